"""The algorithms that beat XLA:CPU's own convolution, and the choice among them."""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import convolution
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.promotion import is_float
from dynamo_xla.lowering.targets.cpu import winograd
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import window_shifts

_MAX_UNROLLED = 49
_PIXELS_PER_OUTPUT = 2


class Algorithm(enum.Enum):
    XLAS_OWN = enum.auto()
    POINTWISE = enum.auto()
    WINOGRAD = enum.auto()
    DEPTHWISE = enum.auto()
    COLUMNS = enum.auto()
    PATCHES = enum.auto()


def choose(pixels: Any, weight_shape: Sequence[int], window: Window, may_round: bool) -> Algorithm:
    """For an input with that many pixels in its batch. Only Winograd's needs `may_round`."""
    outputs, inputs, *kernel = weight_shape
    if window.transposed:
        return Algorithm.XLAS_OWN
    is_plain = {window.groups, *window.stride, *window.dilation} == {1}
    if may_round and is_plain and winograd.pays(pixels, weight_shape):
        return Algorithm.WINOGRAD
    if window.groups == 1 and set(kernel) == {1} and not any(window.padding):
        return Algorithm.POINTWISE
    if math.prod(kernel) <= _MAX_UNROLLED:
        if inputs == 1 and window.groups > 1:
            return Algorithm.DEPTHWISE
        visited = pixels // math.prod(window.stride)
        if (
            window.groups == 1
            and isinstance(visited, int)
            and visited <= outputs * _PIXELS_PER_OUTPUT
        ):
            return Algorithm.COLUMNS
    return Algorithm.PATCHES if _cuts_patches(kernel, window) else Algorithm.XLAS_OWN


@CPU.replaces(convolution.convolve)
def convolve(x: Array, weight: Array, window: Window, *, differentiable: bool = True) -> Array:
    pixels = math.prod(x.shape[:-1])
    xlas_own = functools.partial(context.portable_form(convolution.convolve), x, weight, window)
    # Winograd's form holds a loop, which JAX cannot differentiate and XLA cannot shard.
    may_round = is_float(x.dtype) and not (differentiable or context.current().partitioned)
    match choose(pixels, weight.shape, window, may_round):
        case Algorithm.WINOGRAD:
            return winograd.convolve(x, weight, window.padding, xlas_own)
        case Algorithm.POINTWISE:
            return _as_product(lax.slice(x, [0] * x.ndim, x.shape, (1, *window.stride, 1)), weight)
        case Algorithm.DEPTHWISE:
            return _depthwise(x, weight, window)
        case Algorithm.COLUMNS:
            return _by_columns(x, weight, window, pixels // math.prod(window.stride))
        case Algorithm.PATCHES:
            return _by_patches(x, weight)
    return xlas_own()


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
