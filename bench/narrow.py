"""A stack of linear layers with narrow weights, beside the same in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dynamo_xla
from bench import timing
from bench.processes import isolated

_ROWS = 1, 2, 8, 64
_WIDTH, _INNER, _PAIRS = 1024, 2816, 6


def _quantised_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    step = x.abs().amax(1, keepdim=True) / 127
    return torch._int_mm((x / step).round().to(torch.int8), weight.T) * step * scales


#: The types of the activations and of the weights, and the layer.
_FORMS: dict[str, tuple[torch.dtype, torch.dtype, Callable[..., Tensor]]] = {
    "float32": (torch.float32, torch.float32, lambda x, w, s: F.linear(x, w) * s),
    "bfloat16": (torch.bfloat16, torch.bfloat16, lambda x, w, s: F.linear(x, w) * s),
    "int8, as torchao widens it": (torch.float32, torch.int8, lambda x, w, s: x @ w.T.float() * s),
    "_weight_int8pack_mm": (torch.float32, torch.int8, torch._weight_int8pack_mm),
    "_int_mm": (torch.float32, torch.int8, _quantised_product),
}


def run() -> dict[str, Any]:
    return {str(rows): isolated(measure, rows) for rows in _ROWS}


def _stack(layer: Callable[..., Tensor], x: Tensor, weights: list[tuple[Tensor, Tensor]]) -> Tensor:
    for weight, scales in weights:
        x = layer(x, weight, scales)
    return x


def measure(rows: int) -> dict[str, Any]:
    torch.manual_seed(0)
    shapes = [(_INNER, _WIDTH), (_WIDTH, _INNER)] * _PAIRS
    x, drawn = torch.randn(rows, _WIDTH), [torch.randint(-127, 128, shape) for shape in shapes]
    calls: dict[str, timing.Call] = {}
    for name, (real, stored, layer) in _FORMS.items():
        scales = [torch.full((len(w),), w.shape[1] ** -0.5 / 73, dtype=real) for w in drawn]
        args = layer, x.to(real), [(w.to(stored), s) for w, s in zip(drawn, scales, strict=True)]
        calls[name] = functools.partial(dynamo_xla.compile(_stack, full_graph=True), *args)
        timing.require_same(name, calls[name]().float(), calls["float32"](), 0.1)
    return timing.interleaved(calls, 5)
