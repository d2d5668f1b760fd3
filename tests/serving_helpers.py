"""A real server process on loopback, and models to put in it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time

import jsonschema
import torch
from starlette.testclient import TestClient
from torch import nn

from dynamo_xla.cli import serve as command
from dynamo_xla.cli.arguments import parser
from dynamo_xla.serving.http.app import App
from dynamo_xla.serving.service import Service
from dynamo_xla.serving.telemetry import Telemetry
from tests.helpers import ROOT


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 8)

    def forward(self, ids, attention_mask):
        tokens, mask = self.table(ids), attention_mask[..., None]
        return {"tokens": tokens, "pooled": self.head((tokens * mask).sum(1) / mask.sum(1))}


class Centred(nn.Module):
    """Its rows depend on each other, so it must not be batched."""

    def forward(self, x):
        return x - x.mean(0)


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.4 if x[0, 0] == 7 else 0)
        return x * 2


class Scaled(nn.Module):
    """On its example, a batch gives what single requests give."""

    def forward(self, x):
        return torch.where(x.max() > 1, x / 255, x)


def scaled():
    return Scaled(), torch.rand(1, 4)


def wide():
    return nn.Linear(1, 2_000_000), torch.ones(1, 1)


def late():
    time.sleep(600)


def tagger():
    return Tagger(), (torch.tensor([[4, 9, 2]]), torch.ones(1, 3, dtype=torch.int64))


def centred():
    return Centred(), torch.tensor([[1.0, 2.0, 4.0]])


def slow():
    return Slow(), torch.ones(1, 1)


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.port = int(self.wait_for(lambda: re.search(r"127\.0\.0\.1:(\d+)", self.log()))[1])
        self.address = f"127.0.0.1:{self.port}"

    def log(self):
        return self._log.read_text()

    def wait_for(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        return found

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, path, body=None, headers=()):
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            response = connection.getresponse()
            data = response.read()
        return response.status, data.decode() if path == "/metrics" else json.loads(data)

    def metric(self, name):
        return float(re.search(rf"^dynamo_xla_{name} (\S+)", self.request("/metrics")[1], re.M)[1])

    def ready(self):
        self.wait_for(lambda: self.request("/v2/health/ready")[0] == 200)
        return self


@contextlib.contextmanager
def serve(folder, model, *flags, **environment):
    model = f"{__file__}:{model}" if model in globals() else str(model)
    line = [sys.executable, "-m", "dynamo_xla", "serve", model, "--port=0", "--name=m", *flags]
    environment = {
        "DYNAMO_XLA_CACHE_DIR": str(folder / "cache"),
        "DYNAMO_XLA_CACHE_SIZE_MB": "64",
        **environment,
    }
    log = folder / "server.log"
    with (
        log.open("w") as file,
        subprocess.Popen(line, stderr=file, cwd=ROOT, env=os.environ | environment) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()


@contextlib.contextmanager
def in_process(model, *flags):
    """An HTTP client for the same routes, without the start of a process."""
    model = f"{__file__}:{model}" if model in globals() else str(model)
    arguments = parser().parse_args(["serve", model, "--name=m", *flags])
    settings, telemetry = command.settings_of(arguments), Telemetry()
    app, threads = App(settings, telemetry), torch.get_num_threads()
    app.service = Service(command.load_model(arguments), settings, telemetry)
    app.service.warm_up()
    app.ready = True
    try:
        with TestClient(app.app()) as client:
            yield client
    finally:
        torch.set_num_threads(threads)
        app.service.stop()


def conforming(name, answer):
    """Check an answer against the schema of that name that OpenAI publishes, and return it."""
    schemas = json.loads((ROOT / "tests/data/openai-answers.json").read_text())
    jsonschema.Draft202012Validator(schemas | {"$ref": f"#/$defs/{name}"}).validate(answer)
    return answer


def streamed_events(text):
    found = [each.removeprefix("data: ") for each in text.split("\n\n")]
    assert found[-2:] == ["[DONE]", ""]
    return [*map(json.loads, found[:-2])]
