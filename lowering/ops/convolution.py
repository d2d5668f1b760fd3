"""Convolutions in any number of dimensions, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    per_dim,
    where_wanted,
)
from dynamo_xla.lowering.ops.matmul import operand
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    ORDERED,
    Operand,
    PaddingRule,
    padding_rule,
    traced,
)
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
        *lists, transposed, output_padding, groups = options
        stride, padding, dilation, extra = (per_dim(x, rank) for x in (*lists, output_padding))
        return cls(stride, padding, dilation, transposed, extra, groups)

    def spans(self, kernel: Sequence[int]) -> list[int]:
        """The distance from a kernel's first tap to its last, along each axis."""
        return [d * (k - 1) for d, k in zip(self.dilation, kernel, strict=True)]

    def counts(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[int]:
        """The size of the result along each axis."""
        columns = sizes, self.stride, self.padding, self.spans(kernel), self.output_padding
        return [
            (n - 1) * s - 2 * p + span + 1 + extra
            if self.transposed
            else (n + 2 * p - span - 1) // s + 1
            for n, s, p, span, extra in zip(*columns, strict=True)
        ]


@context.building_block
def to_channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


@context.building_block
def from_channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


@context.building_block
def convolve(x: Array, weight: Array, window: Window) -> Array:
    """Convolve an NHWC image with a weight in torch's OIHW order."""
    if window.transposed:
        return _transposed(x, weight, window)
    return _sliding(x, weight, window.stride, [(p, p) for p in window.padding], None, window)


def reversed_kernel(weight: Array, groups: int) -> Array:
    """The kernel that a transposed convolution slides: channels swapped, and taps reversed."""
    inputs, outputs, *kernel = weight.shape
    grouped = weight.reshape(groups, inputs // groups, outputs, *kernel)
    swapped = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel)
    return jnp.flip(swapped, tuple(range(2, weight.ndim)))


def _transposed(x: Array, weight: Array, window: Window) -> Array:
    columns = window.spans(weight.shape[2:]), window.padding, window.output_padding
    padding = [(span - p, span - p + extra) for span, p, extra in zip(*columns, strict=True)]
    kernel = reversed_kernel(weight, window.groups)
    return _sliding(x, kernel, (1,) * len(padding), padding, window.stride, window)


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
    y = convolve(operand(to_channels_last(x)), operand(weight), window)
    y = y if bias is None else widen(y) + widen(bias)
    return from_channels_last(cast(y, context.result_dtype()))


def _image_labels(x: Operand) -> list[Any]:
    return ["batch", EXACT, *[ORDERED] * (x.rank - 2)]


@padding_rule(aten.convolution)
def convolution_padding(result: Operand, x: Operand, weight: Operand, *options: Any) -> PaddingRule:
    _, _, padding, _, transposed, *_ = options
    sizes_are_one = all(type(size) is int and size == 1 for size in weight.example.shape[2:])
    is_apart = sizes_are_one and not transposed and not any(padding)
    labels = _image_labels(x)
    return PaddingRule({x: labels}, [labels], reduced=[] if is_apart else [ORDERED])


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
    grad, image = (operand(to_channels_last(each)) for each in (grad, x))
    weight = operand(weight)
    return where_wanted(
        wanted,
        lambda: from_channels_last(cast(image_gradient(grad, image, weight, window), x.dtype)),
        lambda: weight_gradient(grad, image, weight, window),
        lambda: lax.collapse(widen(grad), 0, grad.ndim - 1).sum(0),
    )


@padding_rule(aten.convolution_backward)
def convolution_backward_padding(
    result: Operand, grad: Operand, x: Operand, weight: Operand, bias_sizes: Any, *options: Any
) -> PaddingRule:
    labels = _image_labels(x)
    window = Window.of(weight.example, *(traced(each) for each in options[:-1]))
    pixels = zip(
        window.counts(x.example.shape[2:], weight.example.shape[2:]),
        grad.example.shape[2:],
        strict=True,
    )
    return PaddingRule(
        {grad: labels, x: labels}, [labels, []], reduced=["batch", ORDERED], equal=[*pixels]
    )


def image_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    """The gradient of a convolution's input.

    A convolution and its transposed form are each other's gradient.
    """
    sizes, spans = x.shape[1:-1], window.spans(weight.shape[2:])
    columns = zip(sizes, window.padding, spans, window.stride, strict=True)
    unvisited = tuple(0 if window.transposed else (n + 2 * p - r - 1) % s for n, p, r, s in columns)
    opposite = dataclasses.replace(
        window, transposed=not window.transposed, output_padding=unvisited
    )
    return convolve(grad, weight, opposite)[:, *map(slice, sizes)]


@context.building_block
def weight_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    plain = context.portable_form(convolve)
    return jax.vjp(lambda weight: plain(x, weight, window), weight)[1](grad)[0]
