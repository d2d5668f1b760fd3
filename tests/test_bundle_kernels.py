"""A bundle's program is portable, and yet a loaded bundle runs on the kernels."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla.bundle import manifest
from dynamo_xla.compiling import machine_code
from tests.helpers import assert_close, on_xla


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(50, 96), nn.Linear(96, 192)
        self.convolution = nn.Conv1d(64, 40, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        rows, length = tokens.shape
        x = self.linear(self.embedding(tokens)).view(rows, length, 3, 2, 32).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(*x, is_causal=True).transpose(1, 2).flatten(2)
        x = x.masked_fill(x < -0.5, -torch.inf).exp().to(torch.float64).float() / length
        return F.gelu(self.convolution(x.mT)) + self.calls, F.dropout(torch.ones(rows, 99))


@pytest.fixture
def kernels_called(monkeypatch):
    called, provide = set(), machine_code.provide

    def note(names):
        called.update(name.split(".")[1] for name in names)
        return provide(names)

    monkeypatch.setattr(machine_code, "provide", note)
    return called


@pytest.fixture
def exported(tmp_path):
    model, sizes = Model(), {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", min=4)}
    dynamo_xla.export(model, torch.randint(50, (2, 40)), tmp_path / "bundle", (sizes,))
    return model, tmp_path / "bundle"


@torch.no_grad()
def test_kernels_give_what_the_stored_program_gives(exported, kernels_called):
    model, folder = exported
    assert all(b"dynamo_xla.matmul" not in path.read_bytes() for path in folder.iterdir())
    plain, fast = dynamo_xla.load(folder, kernels=False), dynamo_xla.load(folder)
    for shape, more in [((3, 70), []), ((1, 101), ["im2col"])]:
        tokens, results = torch.randint(50, shape), []
        for bundle, expected in ((plain, set()), (fast, {"matmul", "attention", *more})):
            kernels_called.clear()
            torch.manual_seed(1)
            with on_xla(executions=1):
                results.append(bundle(tokens))
            assert kernels_called == expected
        assert_close(results[1], results[0])
        assert_close(results[1][0], model(tokens)[0])
    with pytest.raises(IndexError, match=r"embedding.*index 50"):
        fast(torch.full((3, 70), 50))
    assert fast.weights["calls"] == 2


@torch.no_grad()
@pytest.mark.parametrize(
    ("old", "new"),
    [("aten.gelu.default", "aten.unheard_of.default"), ('"torch":"float64"', '"torch":"load"')],
)
def test_a_graph_that_is_not_understood_is_ignored(exported, kernels_called, old, new):
    model, folder = exported
    described = json.loads((folder / manifest.FILE).read_text())
    path = folder / described["files"]["graph"]["name"]
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    described["files"]["graph"]["sha256"] = manifest.digest(path)
    described["sha256"] = manifest.checksum(described)
    (folder / manifest.FILE).write_text(json.dumps(described))
    tokens = torch.randint(50, (3, 70))
    with on_xla(executions=1):
        assert_close(dynamo_xla.load(folder)(tokens)[0], model(tokens)[0])
    assert not kernels_called
