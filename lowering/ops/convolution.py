"""Convolutions in any number of dimensions, and their gradients."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import winograd
from dynamo_xla.lowering.ops.common import aten, per_dim, where_wanted, window_shifts
from dynamo_xla.lowering.ops.matmul import einsum, operand
from dynamo_xla.lowering.passes.channels_last import from_channels_last, to_channels_last
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

_MAX_UNROLLED = 49
_PIXELS_PER_OUTPUT = 2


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

    def suits_winograd(self, pixels: Any, weight: Any) -> bool:
        is_plain = not self.transposed and {self.groups, *self.stride, *self.dilation} == {1}
        return is_plain and winograd.pays(pixels, weight.shape)


def convolve(x: Array, weight: Array, window: Window) -> Array:
    """Channels-last in and out; the weight is in torch's order."""
    if window.transposed:
        return _transposed(x, weight, window)
    outputs, inputs, *kernel = weight.shape
    is_pointwise = set(kernel) == {1} and not any(window.padding)
    if window.groups == 1 and is_pointwise:
        return _as_product(lax.slice(x, [0] * x.ndim, x.shape, (1, *window.stride, 1)), weight)
    if context.on_cpu() and math.prod(kernel) <= _MAX_UNROLLED:
        if inputs == 1 and window.groups > 1:
            return _depthwise(x, weight, window)
        pixels = math.prod(x.shape[:-1]) // math.prod(window.stride)
        if window.groups == 1 and has_few_pixels(pixels, outputs):
            return _by_columns(x, weight, window, pixels)
    if context.on_cpu() and _cuts_patches(kernel, window):
        return _by_patches(x, weight)
    padding = [(p, p) for p in window.padding]
    return _general(x, weight, window.stride, padding, None, window)


def _fastest(x: Array, weight: Array, window: Window) -> Array:
    """Like `convolve`, but JAX cannot differentiate it."""
    pixels = math.prod(x.shape[:-1])
    is_local = context.on_cpu() and not context.current().partitioned
    if is_local and jnp.issubdtype(x.dtype, jnp.floating) and window.suits_winograd(pixels, weight):
        padding = [(p, p) for p in window.padding]
        direct = functools.partial(_general, x, weight, window.stride, padding, None, window)
        return winograd.convolve(x, weight, window.padding, direct)
    return convolve(x, weight, window)


def has_few_pixels(pixels: Any, outputs: int) -> bool:
    return isinstance(pixels, int) and pixels <= outputs * _PIXELS_PER_OUTPUT


def _as_product(columns: Array, weight: Array) -> Array:
    flat = columns.reshape(-1, columns.shape[-1])
    rows = einsum("pi,oi->po", flat, weight.reshape(len(weight), -1))
    return rows.reshape(*columns.shape[:-1], -1)


def _shifts(x: Array, weight: Array, window: Window) -> list[Array]:
    padding = [(0, 0), *((p, p) for p in window.padding), (0, 0)]
    sizes, strides, dilation = (
        (1, *each, 1) for each in (weight.shape[2:], window.stride, window.dilation)
    )
    return list(window_shifts(x, 0, sizes, strides, padding, dilation))


def _depthwise(x: Array, weight: Array, window: Window) -> Array:
    """One fused loop. XLA:CPU's own grouped convolution is twenty times slower."""
    x = jnp.repeat(x, len(weight) // window.groups, -1) if len(weight) > window.groups else x
    taps = lax.optimization_barrier(weight.reshape(len(weight), -1).T)
    return functools.reduce(jnp.add, map(jnp.multiply, _shifts(x, weight, window), taps))


def _by_columns(x: Array, weight: Array, window: Window, pixels: int) -> Array:
    """With few pixels it is cheaper to rearrange the image than the weight."""
    shifts = _shifts(x, weight, window)
    if pixels * 4 <= len(weight) and not _is_spatial_first():
        columns = jnp.stack(shifts, -1)
        return _as_product(columns.reshape(*columns.shape[:-2], -1), weight)
    return _as_product(jnp.concatenate(shifts, -1), jnp.moveaxis(weight, 1, -1))


def _is_spatial_first() -> bool:
    """Whether the weight is stored with its kernel outside its channels, as frozen ones are."""
    weight = nodes.argument(context.current().node, "weight")
    return symints.size_hint(weight.stride(-1)) > symints.size_hint(weight.stride(1))


def _cuts_patches(kernel: Sequence[int], window: Window) -> bool:
    plain = window.groups == 1 and not any(window.padding) and set(window.dilation) == {1}
    return plain and tuple(kernel) == window.stride


def _by_patches(x: Array, weight: Array) -> Array:
    kernel = weight.shape[2:]
    counts = [size // k for size, k in zip(x.shape[1:], kernel, strict=False)]
    x = x[(slice(None), *(slice(n * k) for n, k in zip(counts, kernel, strict=True)))]
    x = x.reshape(x.shape[0], *itertools.chain(*zip(counts, kernel, strict=True)), x.shape[-1])
    last = x.ndim - 1
    patches = x.transpose(0, *range(1, last, 2), last, *range(2, last, 2))
    return _as_product(patches.reshape(x.shape[0], *counts, -1), weight)


def _transposed(x: Array, weight: Array, window: Window) -> Array:
    inputs, outputs, *kernel = weight.shape
    grouped = weight.reshape(window.groups, inputs // window.groups, outputs, *kernel)
    swapped = grouped.swapaxes(1, 2).reshape(window.groups * outputs, -1, *kernel)
    reach = [
        d * (k - 1) - p for d, k, p in zip(window.dilation, kernel, window.padding, strict=True)
    ]
    padding = [(r, r + extra) for r, extra in zip(reach, window.output_padding, strict=True)]
    flipped = jnp.flip(swapped, tuple(range(2, weight.ndim)))
    return _general(x, flipped, (1,) * len(kernel), padding, window.stride, window)


def _general(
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
def convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    y = _fastest(operand(to_channels_last(x)), operand(weight), Window.of(weight, *options))
    y = y if bias is None else widen(y) + widen(bias)
    return from_channels_last(cast(y, context.result_dtype()))


@lowers(aten._convolution.default)
def _convolution(*args: Any) -> Array:
    return convolution(*args[:9])


@lowers(aten.convolution_backward)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Sequence[int] | None, *options: Any
) -> list[Array | None]:
    window, wanted = Window.of(weight, *options[:-1]), options[-1]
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
