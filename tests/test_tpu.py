"""The TPU's target, with no TPU: its programs are lowered for one, and run on a CPU device."""

import copy
import re

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from bench.zoo_models import ZOO, make
from dynamo_xla import devices, metrics
from dynamo_xla.compat import pjrt
from dynamo_xla.frontend import select_placement
from dynamo_xla.graph import placement
from dynamo_xla.models.builtin import SmallGpt
from tests.helpers import assert_close, on_xla, xla

WIDE = re.compile(r"[<x]f64>")


class Lowered(Exception):
    """Ends a call that need not run."""


@pytest.fixture
def tpu(monkeypatch):
    class Pretended(placement.OnDevice):
        programs, runs = [], True

        def launcher(self, source):
            types = [jax.ShapeDtypeStruct(*each) for each in source.signature.argument_types()]
            with pjrt.own_jax_settings():
                traced = jax.jit(lambda *arrays: source.function(*arrays)[0]).trace(*types)
                self.programs.append(text := traced.lower(lowering_platforms=("tpu",)).as_text())
            assert not WIDE.search(text)
            if not self.runs:
                raise Lowered
            return super().launcher(source)

    def placed(options):
        own = Pretended(devices.own_cpu())
        own.platform = "tpu"
        return own

    monkeypatch.setattr(select_placement, "for_cpu_tensors", placed)
    return Pretended


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.NAdam])
def test_a_whole_step_has_no_64_bit_float_and_a_32_bit_failure_code(tpu, kind):
    def step(model, optimizer, ids, scale):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()) * scale
        loss.backward()
        optimizer.step()
        return loss.detach()

    model, compiled = SmallGpt(layers=1, width=16), dynamo_xla.compile(step, full_graph=True)
    ours, eager = ((m, kind(m.parameters(), 1e-3)) for m in (model, copy.deepcopy(model)))
    for length, scale in ((5, 1.0), (6, 0.5), (7, 0.25)):
        ids = torch.randint(512, (2, length))
        with on_xla(executions=1):
            assert_close(compiled(*ours, ids, scale), step(*eager, ids, scale))
    assert_close(model.head.state_dict(), eager[0].head.state_dict())
    assert re.search(
        r"tensor<2xi32>[^>]*\) {$", re.search("func public @main.*", tpu.programs[-1])[0]
    )
    with pytest.raises(IndexError, match="600"):
        compiled(*ours, torch.full((2, 7), 600), 0.25)


def test_numbers_that_change_and_random_draws(tpu):
    def function(x, factor):
        return (
            x * factor + torch.arange(0.5, len(x) / 2 + 0.5, 0.5),
            F.dropout(x),
            torch.randn_like(x),
        )

    compiled = xla(function)
    for length, factor in ((4, 0.1), (5, 0.2), (6, 0.3)):
        with on_xla(executions=1):
            assert_close(compiled(x := torch.randn(length), factor)[0], function(x, factor)[0])


@pytest.mark.filterwarnings("ignore::dynamo_xla.XlaWarning")
def test_what_needs_64_bits_falls_back_by_name(tpu):
    def function(x, wide):
        return (
            (x + 1).double().sum(),
            (wide + 1e-12).float().sin(),
            x.lgamma(),
            wide.mul_(1 + 1e-12),
        )

    x, wide = torch.rand(3), torch.rand(3, dtype=torch.float64)
    ours, eager = xla(function)(x, copy := wide.clone()), function(x, wide)
    assert_close(ours, eager)
    assert torch.equal(copy, wide) and tpu.programs
    names = "_to_copy.default", "sum.default", "add.Tensor", "lgamma.default", "mul.Tensor"
    assert metrics.snapshot().fallbacks.keys() >= {f"aten.{name}" for name in names}


def test_a_bundle_for_a_tpu(tmp_path):
    class Ramp(nn.Module):
        def forward(self, x):
            return x + torch.arange(0.0, len(x))

    for name, dtype in (("narrow", torch.float32), ("wide", torch.float64)):
        dynamo_xla.export(Ramp(), (torch.ones(3, dtype=dtype),), tmp_path / name, platforms=["tpu"])
        (program,) = (tmp_path / name).glob("*.stablehlo")
        text = jax.export.deserialize(bytearray(program.read_bytes())).mlir_module()
        assert bool(WIDE.search(text)) == (name == "wide")


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_the_zoo(tpu, name):
    (model, inputs), tpu.runs = make(name), False
    with pytest.raises(Lowered):
        xla(model)(**inputs)
    assert not metrics.snapshot().fallbacks
