"""The CPU's tuning stays on the CPU, and the portable rules are right without it."""

import copy
import dataclasses

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import dynamo_xla
from dynamo_xla.bundle import tracing
from dynamo_xla.lowering import targets
from dynamo_xla.runtime.staleness import copies_of
from tests.helpers import assert_close, check, gradients, on_xla


class Tuned(nn.Module):
    """Each line takes a form of the CPU's own."""

    def __init__(self):
        super().__init__()
        self.wide, self.depthwise = nn.Conv2d(128, 128, 3), nn.Conv2d(128, 128, 3, groups=128)
        self.linear = nn.Linear(256, 256)

    def forward(self, image, row, tokens):
        image = F.max_pool2d(self.depthwise(self.wide(image)), 2, padding=1)
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return image.amax(1) / 3, self.linear(row).exp().log(), attended


def inputs():
    return torch.randn(2, 128, 33, 33), torch.randn(1, 256), torch.randn(1, 4, 1100, 8)


def marks_of_tuning(text):
    marks = "row_major", "stablehlo.concatenate"
    return {mark for mark in marks if mark in text}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_the_cpu_gets_its_tuning(platform, tmp_path):
    dynamo_xla.export(Tuned().eval(), inputs(), tmp_path / "bundle", platforms=[platform])
    (program,) = (tmp_path / "bundle").glob("*.stablehlo")
    text = jax.export.deserialize(bytearray(program.read_bytes())).mlir_module()
    options = targets.target_for(platform).compiler_options
    if platform == "cpu":
        assert len(marks_of_tuning(text)) == 2 and any("cpu" in name for name in options)
    else:
        assert not marks_of_tuning(text) and not any("cpu" in name for name in options)
        assert text.count("stablehlo.convolution") == 2 and "reduce_window" in text


def test_every_platform_hides_values_from_the_simplifier(monkeypatch):
    monkeypatch.delitem(targets.BY_PLATFORM, "cpu")
    check(lambda x: (x.exp().log(), (x + 2.0**30) - 2.0**30), torch.tensor([130.0, 0.25]))


def test_a_refused_option_is_an_error_if_it_guards_results(monkeypatch):
    cpu, x = targets.target_for("cpu"), torch.ones(2)
    monkeypatch.setattr(cpu, "tuning_options", {"xla_unknown_speed": True})
    with pytest.warns(dynamo_xla.XlaWarning, match="xla_unknown_speed"):
        check(torch.sin, x)
    monkeypatch.setattr(cpu, "exact_options", {"xla_unknown_guard": True})
    with pytest.raises(RuntimeError, match="xla_unknown_guard"):
        check(torch.cos, x)


def test_a_bundle_for_several_platforms_keeps_the_cpus_exactness_and_checks(tmp_path):
    class Model(nn.Module):
        def forward(self, x, index):
            return x.amax(1)[index]

    x, index = torch.ones(8, 8192), torch.tensor([0, 1])
    x[0, 37] = torch.nan
    dynamo_xla.export(Model(), (x, index), tmp_path / "bundle", platforms=["cuda", "tpu", "cpu"])
    loaded = dynamo_xla.load(tmp_path / "bundle")
    with on_xla(executions=1):
        assert_close(loaded(x, index), Model()(x, index))
    with pytest.raises(IndexError, match="index 9"):
        loaded(x, torch.tensor([0, 9]))


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.delitem(targets.BY_PLATFORM, "cpu")


@pytest.mark.slow
def test_the_portable_rules_give_eagers_results_and_gradients(portable):
    model, args = Tuned(), [x.requires_grad_() for x in inputs()]

    def flat(*args):
        return sum(F.pad(each.flatten(), (0, 35200 - each.numel())) for each in model(*args))

    expected = flat(*args)
    with on_xla(executions=2):
        actual = dynamo_xla.compile(flat)(*args)
        assert_close((actual, gradients(actual, args)), (expected, gradients(expected, args)))
    assert not marks_of_tuning(dynamo_xla.explain(flat, *args).graphs[0].stablehlo)


@torch.no_grad()
def test_frozen_weights_are_folded_on_any_platform(portable):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)).eval()
    x = torch.randn(2, 3, 9, 9)
    with on_xla(executions=1):
        assert_close(dynamo_xla.compile(model, freeze=True)(x), model(x))
    ((_, folded),) = copies_of(model[0].weight).values()
    assert folded.is_contiguous() and not copies_of(model[2].weight)


class OnItsOwnDevice(Tuned):
    def forward(self, image, row, tokens):
        return *super().forward(image, row, tokens), row + torch.arange(256, device=row.device)


def test_a_graph_of_cuda_tensors_lowers_for_cuda_and_computes_what_eager_does():
    model, args = OnItsOwnDevice().eval(), inputs()
    on_cuda, weights = copy.deepcopy(model).requires_grad_(False), model.state_dict()
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, device="cuda") for x in args]
        state = {k: torch.empty(x.shape, device="cuda") for k, x in weights.items()}
        on_cuda.load_state_dict(state, assign=True)
    traced = tracing.trace(on_cuda, fakes, None, ["cuda"])
    assert not marks_of_tuning(traced.exported.mlir_module())
    arrays = [x.numpy() for x in (*map(weights.get, traced.weights), *args)]
    with jax.enable_x64():  # it holds only portable ops, so the CPU can run it
        results = dataclasses.replace(traced.exported, platforms=("cpu",)).call(*arrays)
    assert_close([torch.tensor(np.asarray(x)) for x in results], model(*args))
