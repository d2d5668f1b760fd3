"""Convolutions in one and two dimensions, and their gradients."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import convolution as dense
from dynamo_xla.kernels import depthwise
from dynamo_xla.kernels.convolution import Axis
from dynamo_xla.kernels.matmul import Matrix, matmul
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import convolution as portable
from dynamo_xla.lowering.ops.common import aten, where_wanted
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu.channels_last import from_channels_last, to_channels_last
from dynamo_xla.lowering.targets.cpu.kernels import epilogues
from dynamo_xla.lowering.targets.cpu.kernels.epilogues import Steps
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    is_worth,
    kernel_rule,
    takes,
    without_kernel,
)

#: With fewer outputs in a group, most lanes would be empty.
_MIN_OUTPUTS = 4
_BORDERED = "bordered"


@kernel_rule(aten.constant_pad_nd.default)
def constant_pad(x: Array, widths: Sequence[Any], value: Any = 0) -> Array:
    """Note a border of zeros, which a convolution can read without its being made."""
    result = without_kernel(x, widths, value)
    is_plain = all(type(width) is int and width >= 0 for width in widths)
    if (
        is_plain
        and len(widths) <= 2 * (x.ndim - 2)
        and type(value) in (int, float)
        and value == 0
        and x.size
    ):
        befores = [*widths[::2], *[0] * (x.ndim - 2 - len(widths) // 2)][::-1]
        context.note(result, _BORDERED, (x, befores))
    return result


def _axes(x: Array, weight: Array, window: Window, counts: Sequence[int]) -> tuple[Axis, Axis]:
    """For an NHWC image. One dimension counts as two, the first of size 1."""
    sizes, taps = x.shape[1:-1], weight.shape[2:]
    columns = (
        sizes,
        taps,
        window.stride,
        window.padding,
        window.dilation,
        counts,
    )
    *_, down, across = Axis(1, 1, 1, 0, 1, 1), *map(Axis, *columns)
    return down, across


def _is_depthwise(weight: Array, window: Window) -> bool:
    return weight.shape[:2] == (window.groups, 1) and weight.shape[-1] <= depthwise.MAX_TAPS_ACROSS


def _is_pointwise(weight: Array, window: Window) -> bool:
    return {window.groups, *weight.shape[2:], *window.stride} == {1} and not any(window.padding)


def _suits(x: Array, weight: Array, window: Window) -> bool:
    if not takes(x, weight) or x.ndim > 4 or window.transposed:
        return False
    pixels = len(x) * math.prod(window.counts(x.shape[2:], weight.shape[2:]))
    is_wide = len(weight) >= _MIN_OUTPUTS * (1 if _is_depthwise(weight, window) else window.groups)
    return is_wide and pixels > 0 and is_worth(pixels * weight.size)


def _kernel_for(
    x: Array, weight: Array, window: Window, counts: Sequence[int], dtype: Any
) -> Callable[[Steps], Array]:
    """`counts` is the size of the result. Windows that reach past the image read zeros."""
    if _is_pointwise(weight, window) and tuple(counts) == x.shape[1:-1]:
        pixels, filters = x.reshape(-1, x.shape[-1]), weight.reshape(weight.shape[:2])
        return functools.partial(matmul, Matrix(pixels), Matrix(filters, is_transposed=True), dtype)
    if _is_depthwise(weight, window):
        return functools.partial(
            depthwise.convolve, x, weight, *_axes(x, weight, window, counts), dtype
        )
    return functools.partial(
        dense.convolve, x, weight, *_axes(x, weight, window, counts), window.groups, dtype
    )


@kernel_rule(aten.convolution.default)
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
) -> Array | None:
    window = Window.of(weight, stride, padding, dilation, transposed, output_padding, groups)
    if not (_suits(x, weight, window) and takes(bias)):
        return None
    shape = len(x), *window.counts(x.shape[2:], weight.shape[2:]), len(weight)
    if bordered := context.noted(x, _BORDERED):
        x, befores = bordered
        window = dataclasses.replace(
            window, padding=tuple(map(operator.add, window.padding, befores))
        )
    run = _kernel_for(to_channels_last(x), weight, window, shape[1:-1], context.result_dtype())
    return from_channels_last(epilogues.launched(run, epilogues.bias_steps(bias), shape))


@kernel_rule(aten.convolution_backward.default)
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
) -> list[Array | None] | None:
    window = Window.of(weight, stride, padding, dilation, transposed, output_padding, groups)
    shape = len(x), len(weight), *window.counts(x.shape[2:], weight.shape[2:])
    if not (_suits(x, weight, window) and takes(grad) and grad.shape == shape):
        return None
    grad, image = to_channels_last(grad), to_channels_last(x)
    return where_wanted(
        wanted,
        lambda: from_channels_last(_image_gradient(grad, image, weight, window)),
        lambda: _weight_gradient(grad, image, weight, window).reshape(weight.shape),
        lambda: widen(grad).reshape(-1, len(weight)).sum(0),
    )


def _image_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    if _is_pointwise(weight, window):
        pixels, filters = grad.reshape(-1, len(weight)), weight.reshape(weight.shape[:2])
        return matmul(Matrix(pixels), Matrix(filters), x.dtype).reshape(x.shape)
    spans = window.spans(weight.shape[2:])
    padding = tuple(span - pad for span, pad in zip(spans, window.padding, strict=True))
    is_wide = _is_depthwise(weight, window) or weight.shape[1] >= _MIN_OUTPUTS
    if set(window.stride) != {1} or min(padding) < 0 or not is_wide:
        return cast(portable.image_gradient(widen(grad), widen(x), widen(weight), window), x.dtype)
    opposite = dataclasses.replace(window, padding=padding)
    filters = portable.reversed_kernel(weight, window.groups)
    return _kernel_for(grad, filters, opposite, x.shape[1:-1], x.dtype)(()).reshape(x.shape)


def _weight_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    if _is_pointwise(weight, window):
        by_pixel, pixels = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        return matmul(Matrix(by_pixel, is_transposed=True), Matrix(pixels), np.float32)
    if _is_depthwise(weight, window):
        return depthwise.weight_gradient(grad, x, *_axes(x, weight, window, grad.shape[1:-1]))
    return dense.weight_gradient(
        grad, x, *_axes(x, weight, window, grad.shape[1:-1]), window.groups
    )
