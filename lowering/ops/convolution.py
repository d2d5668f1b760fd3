"""Convolutions in any number of dimensions, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten, per_dim, where_wanted
from dynamo_xla.lowering.ops.matmul import operand
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import decomposes, lowers


@dataclasses.dataclass(frozen=True)
class Window:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, weight: Any, *options: Any) -> "Window":
        rank = weight.ndim - 2
        return cls(*(o if isinstance(o, int) else per_dim(o, rank) for o in options))  # type: ignore[arg-type]


@context.building_block
def to_channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


@context.building_block
def from_channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


@context.building_block
def convolve(x: Array, weight: Array, window: Window, *, differentiable: bool = True) -> Array:
    """Channels-last in and out; the weight is in torch's order."""
    if window.transposed:
        return _transposed(x, weight, window)
    return _sliding(x, weight, window.stride, [(p, p) for p in window.padding], None, window)


def _transposed(x: Array, weight: Array, window: Window) -> Array:
    inputs, outputs, *kernel = weight.shape
    grouped = weight.reshape(window.groups, inputs // window.groups, outputs, *kernel)
    swapped = grouped.swapaxes(1, 2).reshape(window.groups * outputs, -1, *kernel)
    reach = [
        d * (k - 1) - p for d, k, p in zip(window.dilation, kernel, window.padding, strict=True)
    ]
    padding = [(r, r + extra) for r, extra in zip(reach, window.output_padding, strict=True)]
    flipped = jnp.flip(swapped, tuple(range(2, weight.ndim)))
    return _sliding(x, flipped, (1,) * len(kernel), padding, window.stride, window)


def _sliding(
    x: Array, weight: Array, stride: Any, padding: Any, input_dilation: Any, window: Window
) -> Array:
    spatial = "DHW"[5 - x.ndim :]
    return lax.conv_general_dilated(
        x,
        jnp.moveaxis(weight, (1, 0), (-2, -1)),
        stride,
        padding,
        input_dilation,
        window.dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        window.groups,
    )


@lowers(aten.convolution)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    window = Window.of(weight, stride, padding, dilation, transposed, output_padding, groups)
    y = convolve(operand(to_channels_last(x)), operand(weight), window, differentiable=False)
    y = y if bias is None else widen(y) + widen(bias)
    return from_channels_last(cast(y, context.result_dtype()))


@decomposes(aten._convolution.default)
def convolution_with_backend_switches(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    benchmark: bool,
    deterministic: bool,
    cudnn_enabled: bool,
    allow_tf32: bool,
) -> torch.Tensor:
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )


@lowers(aten.convolution_backward)
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Array | None]:
    window = Window.of(weight, stride, padding, dilation, transposed, output_padding, groups)
    grad = to_channels_last(grad)
    y, pull_back = jax.vjp(
        lambda x, weight: convolve(x, weight, window), operand(to_channels_last(x)), operand(weight)
    )
    grad_x, grad_weight = pull_back(cast(grad, y.dtype))
    return where_wanted(
        wanted,
        lambda: from_channels_last(cast(grad_x, x.dtype)),
        lambda: grad_weight,
        lambda: jnp.sum(widen(grad), tuple(range(grad.ndim - 1))),
    )
