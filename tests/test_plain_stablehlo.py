"""Plain StableHLO, compiled and run by IREE, against eager."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import dynamo_xla
from dynamo_xla import cli
from dynamo_xla.models.builtin import SmallGpt
from tests import tiny_models
from tests.helpers import assert_close


def on_iree(path, *tensors):
    from iree import compiler, runtime

    flags = ["--iree-llvmcpu-target-cpu=generic"]
    binary = compiler.compile_file(
        str(path), input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags
    )
    text = path.read_text()
    assert "sdy" not in text
    results = runtime.load_vm_flatbuffer(binary, driver="local-sync").main(
        *(x.detach().numpy() for x in tensors)
    )
    results = [
        torch.tensor(np.array(x.to_host()))
        for x in (results if isinstance(results, tuple) else [results])
    ]
    return results, json.loads(text.partition("\n")[0].removeprefix("// "))


@pytest.mark.slow
def test_a_transformer_with_its_checks(tmp_path):
    model, ids = SmallGpt(layers=1, width=32), torch.randint(512, (2, 7))
    dynamo_xla.export_stablehlo(model, (ids,), path := tmp_path / "gpt.mlir")
    (logits, failure), described = on_iree(path, ids)
    assert_close(logits, model(ids))
    assert failure[0] == 0 and described["inputs"] == [
        {"name": "tokens", "dtype": "int64", "shape": [2, 7]}
    ]
    code = on_iree(path, ids + 512)[0][-1][0]
    assert described["checks"][code - 1]["error"] == "IndexError"


@pytest.mark.slow
def test_a_convolutional_net_with_its_weights_as_arguments(tmp_path):
    layers = (
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=8),
    )
    model, x = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).eval(), torch.randn(2, 3, 20, 20)
    dynamo_xla.export_stablehlo(model, x, path := tmp_path / "net.mlir", embed_weights=False)
    (y,), described = on_iree(
        path,
        *map(model.state_dict().get, json.loads(path.read_text().split("\n")[0][3:])["weights"]),
        x,
    )
    assert_close(y, model(x))
    assert described["weights"][0] == "0.weight"


@pytest.mark.slow
def test_the_command_writes_a_hugging_face_model(tmp_path):
    from dynamo_xla.models.loader import load_model

    model = load_model(str(folder := tiny_models.encoder(tmp_path / "bert")))
    path = tmp_path / "bert.mlir"
    assert cli.main(["export", str(folder), str(path)]) == 0
    assert_close(
        on_iree(path, *model.inputs.values())[0][:2], [*model.function(**model.inputs).values()]
    )


def test_what_other_runtimes_cannot_run_is_refused(tmp_path):
    class Inverse(nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x)

    with pytest.raises(dynamo_xla.GraphBreakError, match="lapack"):
        dynamo_xla.export_stablehlo(Inverse(), torch.eye(3), tmp_path / "a.mlir")
    with pytest.raises(ValueError, match="writes to its buffers"):
        dynamo_xla.export_stablehlo(nn.BatchNorm1d(3), torch.eye(3), tmp_path / "a.mlir")
    assert not [*tmp_path.iterdir()]
