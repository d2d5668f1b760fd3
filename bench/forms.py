"""What each form of the CPU's target gains: the layers that use it, with it and without it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from bench import layers
from bench.layer_cases import LAYERS, Case, Make
from bench.processes import isolated
from bench.report import speed
from dynamo_xla.lowering.targets.cpu import CPU

#: These keep results exact, or serve the other forms and the kernels, so they cannot be left out.
_NEEDED = "workarounds", "simplifier", "casts", "pipeline", "layout", "permuted", "operand"
_LAYERS_PER_PROCESS = 12


class _Gated(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.mean((2, 3), keepdim=True).sigmoid()


def _between_convolutions(layer: nn.Module) -> Case:
    # A bias before a norm has a gradient of zero, whose rounding could not be compared.
    layers = nn.Conv2d(8, 64, 1, bias=False), layer, nn.Conv2d(64, 8, 1)
    return nn.Sequential(*layers), (torch.randn(8, 8, 56, 56),)


def _by_time_step(x: Tensor) -> Tensor:
    return functools.reduce(lambda state, step: (state + x[:, step]).tanh(), range(64), x[:, 0])


#: Some forms show only beside other ops, as when an image is already channels-last.
_IN_CONTEXT: dict[str, Make] = {
    "in context: max pool": lambda: _between_convolutions(nn.MaxPool2d(3, 2, 1)),
    "in context: batch norm": lambda: _between_convolutions(nn.BatchNorm2d(64)),
    "in context: bilinear x2": lambda: _between_convolutions(nn.Upsample(None, 2, "bilinear")),
    "in context: squeeze and excite": lambda: _between_convolutions(_Gated()),
    "in context: 64 time steps": lambda: (_by_time_step, (torch.randn(16, 64, 1024),)),
    "in context: sum of long rows": lambda: (lambda x: x.sum(0), (torch.randn(64, 50000),)),
}


def run(only: str = "") -> dict[str, Any]:
    names, results = [name for name in LAYERS | _IN_CONTEXT if only in name], {}
    for start in range(0, len(names), _LAYERS_PER_PROCESS):
        own = names[start : start + _LAYERS_PER_PROCESS]
        results |= isolated(measure_all, own, DYNAMO_XLA_CACHE_SIZE_MB="0")
    return results


def measure_all(names: Sequence[str]) -> dict[str, Any]:
    with mock.patch.dict(LAYERS, _IN_CONTEXT):
        return {name: dict(_gains(name)) for name in names}


def _name(form: Callable[..., Any]) -> str:
    return f"{form.__module__.partition('.targets.')[2].removeprefix('cpu.')}.{form.__name__}"


def _speed(layer: str, replacements: dict[Any, Any]) -> float:
    """Over eager, with backward. Dynamo would hand two variants one graph, so each runs alone."""
    with mock.patch.dict(CPU.replacements, replacements, clear=True):
        return speed(layers.measure(layer, "float32", backward=True), "xla")


def _gains(layer: str) -> Iterator[tuple[str, float]]:
    forms = dict(CPU.replacements)
    spies = {block: mock.Mock(wraps=form) for block, form in forms.items()}
    with_all = _speed(layer, spies)
    for block, form in forms.items():
        if spies[block].called and not {*_name(form).split(".")} & {*_NEEDED}:
            others = {key: own for key, own in forms.items() if key != block}
            yield _name(form), with_all / _speed(layer, others)
