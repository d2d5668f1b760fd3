"""The server as a process, through the stock Triton client and plain HTTP."""

import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton

import dynamo_xla
from tests.helpers import assert_close, on_xla
from tests.serving_helpers import Tagger, in_process, serve, tagger

INFER = "/v2/models/m/infer"
FLAGS = "--max-batch=4", "--lengths=4,8", "--max-wait-ms=20", "--max-body-mb=8"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(home):
    with serve(home, "tagger", *FLAGS) as started:
        assert started.request("/v2/health/live")[0] == 200
        assert started.request("/v2/health/ready")[0] == 400
        assert started.request(INFER, message([[1]]))[0] == 503
        yield started.ready()


def message(ids, **changes):
    shape = [len(ids), len(ids[0])]
    return {
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": shape, "data": ids, **changes}]
    }


def floats(rows):
    return {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [len(rows), len(rows[0])], "data": rows}
        ]
    }


def outputs(answer):
    return {
        each["name"]: torch.tensor(each["data"]).view(each["shape"]) for each in answer["outputs"]
    }


@torch.no_grad()
def expected(ids):
    return Tagger()(torch.tensor(ids), torch.ones_like(torch.tensor(ids)))


@pytest.mark.parametrize("binary", [False, True])
def test_the_stock_client(server, binary):
    ids = np.array([[1, 2, 3, 4, 5], [9, 8, 7, 6, 5], [0, 0, 1, 1, 2]])
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert [o["shape"] for o in client.get_model_metadata("m")["outputs"]] == [
            [-1, -1, 8],
            [-1, 8],
        ]
        inputs = [triton.InferInput(name, ids.shape, "INT64") for name in ("attention_mask", "ids")]
        (
            inputs[0].set_data_from_numpy(np.ones_like(ids), binary),
            inputs[1].set_data_from_numpy(ids, binary),
        )
        wanted = (
            None
            if binary
            else [triton.InferRequestedOutput(n, False) for n in ("tokens", "pooled")]
        )
        result = client.infer("m", inputs, "1", wanted, "abc", request_compression_algorithm="gzip")
        config = client.get_model_config("m")
    assert config["max_batch_size"] == 4 and config["output"][0]["dims"] == [-1, 8]
    assert result.get_response()["id"] == "abc"
    assert_close(
        [torch.tensor(result.as_numpy(n)) for n in ("tokens", "pooled")], expected(ids.tolist())
    )


def test_concurrent_requests_are_batched_with_no_compile_and_a_bad_one_fails_alone(server):
    requests = [[[i % 50] * (1 + i % 8)] * (1 + i % 2) if i % 7 else [[3, 50]] for i in range(84)]
    compiles, batches = server.metric("compiles_total"), server.metric("batch_size_count")
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda ids: server.request(INFER, message(ids)), requests))
    for ids, (status, answer) in zip(requests, answers, strict=True):
        if ids == [[3, 50]]:
            assert (
                status == 400
                and "index 50 is out of bounds" in answer["error"]
                and ".py" not in answer["error"]
            )
        else:
            assert_close(outputs(answer), expected(ids))
    assert server.metric("compiles_total") == compiles == 6
    assert server.metric("batch_size_count") - batches < 72
    assert server.metric('failures_total{route="infer",status="400"}') >= 12


BAD = {
    "not valid JSON": b'{"inputs": [',
    "recursion limit": b"[" * 100_000,
    "must be a JSON object": b"[]",
    "more than 2,097": b"[" + b"[]," * 2_000_000 + b"[]]",
    "Missing input: ids": {},
    "must be an array": {"inputs": 3},
    "Unknown name 'tokens'": message([[1]], name="tokens"),
    "expected INT64": message([[1]], datatype="FP32"),
    "needs 6": message([[1, 2]], shape=[2, 3], data=[1, 2]),
    "does not have the shape": message([[1, 2], [3]]),
    "expected [-1, -1]": message([[1]], shape=[1], data=[1]),
    "sizes from 1 up": message([[1]], shape=[-1, 1]),
    "whole sizes": message([[1]], shape=[1.5, 1]),
    "holds 1.5": message([[1.5]]),
    "holds 'x'": message([["x"]]),
    "out of range": message([[2**63]]),
    "batch size is 5": message([[1]] * 5),
    "length is 9": message([[1] * 9]),
    "binary_data_size is 7": message([[1]], parameters={"binary_data_size": 7}),
    "Unknown name 'logits'": message([[1]]) | {"outputs": [{"name": "logits"}]},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_a_400_that_names_the_cause(server, cause):
    status, answer = server.request(INFER, BAD[cause])
    assert status == 400 and cause in answer["error"]


def test_flat_data_wrong_routes_and_surplus_bytes(server):
    status, answer = server.request(INFER, message([[1, 2], [3, 4]], data=[1, 2, 3, 4]))
    assert_close(outputs(answer), expected([[1, 2], [3, 4]]))
    assert server.request("/v2/models/other/infer", message([[1]]))[0] == 404
    assert server.request("/nowhere") == (404, {"error": "Not Found"})
    assert server.request("/v1/embeddings", {"input": "a"})[0] == 404
    body = json.dumps(message([[1]])).encode()
    status, answer = server.request(
        INFER, body + b"1234", {"Inference-Header-Content-Length": str(len(body))}
    )
    assert status == 400 and "4 bytes" in answer["error"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.connect() as connection:
        connection.request("POST", INFER, headers={"Content-Length": str(2**30)})
        assert connection.getresponse().status == 413
    assert (
        server.request(INFER, gzip.compress(bytes(2**24)), {"Content-Encoding": "gzip"})[0] == 413
    )


@pytest.mark.slow
def test_a_restart_is_warm_and_a_key_guards_all_but_health(server, home, tmp_path):
    environment = {"DYNAMO_XLA_CACHE_DIR": str(home / "cache"), "DYNAMO_XLA_API_KEY": "sesame"}
    with serve(tmp_path, "tagger", *FLAGS, **environment) as again:
        again.ready()
        for token, status in ("sesame", 200), ("wrong", 401), ("", 401):
            assert (
                again.request(INFER, message([[1]]), {"Authorization": f"Bearer {token}"})[0]
                == status
            )
        text = again.request("/metrics", headers={"Authorization": "Bearer sesame"})[1]
        assert 'dynamo_xla_failures_total{route="infer",status="503"} 0.0' in text
        assert "dynamo_xla_compiles_total 0.0" in text and "dynamo_xla_disk_hits_total 6.0" in text


@pytest.mark.slow
def test_batching_goes_off_where_rows_depend_on_each_other(tmp_path):
    with serve(tmp_path, "centred", "--max-batch=3", "--max-wait-ms=50") as started:
        assert "Batching and padding are off" in started.ready().log()
        rows = [[[1.0 * i, 2, 3], [0, 0, 0], [2, 1, 0]][: 1 + i % 3] for i in range(6)]
        with ThreadPoolExecutor(6) as pool:
            for x, (_, answer) in zip(
                rows, pool.map(lambda x: started.request(INFER, floats(x)), rows), strict=True
            ):
                assert_close(outputs(answer)["output"], torch.tensor(x) - torch.tensor(x).mean(0))


def test_mixing_that_the_example_does_not_show_turns_batching_off(caplog):
    with in_process("scaled", "--max-batch=12", "--max-wait-ms=50") as client:
        assert "rows may mix in aten.max" in caplog.text
        rows = [[[value] * 4] * count for value in (0.5, 510.0) for count in (1, 3, 11)]
        with on_xla(executions=6, compiles=0), ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda x: client.post(INFER, json=floats(x)).json(), rows))
        assert [x["outputs"][0]["data"][0] for x in answers] == [0.5] * 3 + [2.0] * 3


def test_the_port_is_open_while_the_model_loads(tmp_path):
    with serve(tmp_path, "late") as started:
        assert started.request("/v2/health/live")[0] == 200
        assert started.request("/v1/models")[0] == 503
        started.process.send_signal(signal.SIGTERM)
        assert started.process.wait(60) == 0


@pytest.mark.slow
def test_stalled_connections_are_closed_and_do_not_hold_up_sigterm(tmp_path):
    with serve(tmp_path, "wide", "--backend=eager", "--max-batch=1", "--timeout=3") as started:
        with socket.create_connection(("127.0.0.1", started.port), 60) as half:
            half.sendall(b"GET /v2 HTTP/1.1\r\nHo")
            assert half.recv(1) == b""
        with started.ready().connect() as deaf:
            body = json.dumps(floats([[1]])).replace('"x"', '"input"')
            deaf.request("POST", INFER, body)
            assert deaf.sock.recv(1)
            started.process.send_signal(signal.SIGTERM)
            assert started.process.wait(30) == 0


@pytest.mark.slow
def test_a_full_queue_a_hang_up_a_timeout_and_sigterm(tmp_path):
    with serve(
        tmp_path, "slow", "--backend=eager", "--max-batch=1", "--max-queue=2", "--timeout=3"
    ) as started:
        edges = np.array([[np.nan], [-np.inf]], np.float32)
        with triton.InferenceServerClient(started.ready().address) as client:
            for row in edges[:, None]:
                given = triton.InferInput("x", [1, 1], "FP32").set_data_from_numpy(row, False)
                in_json = [triton.InferRequestedOutput("output", False)]
                answer = client.infer("m", [given], outputs=in_json)
                np.testing.assert_equal(answer.as_numpy("output"), row)

        def holding(count):
            started.wait_for(lambda: started.metric("requests_in_progress") == count, 10)

        with started.connect() as stalled, started.connect() as leaving:
            for connection in (stalled, leaving):
                connection.request("POST", INFER, headers={"Content-Length": "10"})
            holding(2)
            assert started.request(INFER, floats([[1]]))[0] == 503
            leaving.close()
            holding(1)
            assert stalled.getresponse().status == 408
        with ThreadPoolExecutor(2) as pool:
            answers = [pool.submit(started.request, INFER, floats([[7]])) for _ in range(2)]
            holding(2)
            started.process.send_signal(signal.SIGTERM)
            assert [outputs(answer.result()[1])["output"].item() for answer in answers] == [14, 14]
        assert started.process.wait(30) == 0


@pytest.mark.slow
def test_a_bundle_is_served(tmp_path):
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=8)
    model, example = tagger()
    shapes = [{0: batch, 1: length}] * 2
    dynamo_xla.export(model, tuple(x.repeat(2, 1) for x in example), tmp_path / "bundle", shapes)
    with serve(tmp_path, tmp_path / "bundle", "--max-batch=2") as started:
        status, answer = started.ready().request(INFER, message([[5, 6, 7]]))
        assert status == 200, answer
        assert_close(outputs(answer), expected([[5, 6, 7]]))
