"""The algorithms that beat XLA:CPU's own convolution, and the choice among them."""

import dataclasses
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
from dynamo_xla.lowering.targets.cpu import (
    channels_last,
    depthwise,
    planes,
    runs,
    transposed,
    volumes,
    winograd,
)
from dynamo_xla.lowering.targets.cpu.matmul import over_rows
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import window_shifts

_MAX_UNROLLED = 49
_PIXELS_PER_OUTPUT, _COPIES_PER_OUTPUT = 2, 5
_VECTOR = 8
#: With fewer channels in a group, XLA's own convolution spends its time on cutting out patches.
_MANY_CHANNELS = 32


class Algorithm(enum.Enum):
    XLAS_OWN = enum.auto()
    POINTWISE = enum.auto()
    WINOGRAD = enum.auto()
    DEPTHWISE = enum.auto()
    IM2COL = enum.auto()
    PATCHES = enum.auto()
    IM2COL_NCHW = enum.auto()
    IM2COL_GROUPED = enum.auto()
    CONV3D_AS_2D = enum.auto()


def choose(pixels: Any, weight_shape: Sequence[int], window: Window, may_round: bool) -> Algorithm:
    """Choose the algorithm for a batch with that many pixels. Only Winograd needs `may_round`."""
    outputs, inputs, *kernel = weight_shape
    is_plain = {window.groups, *window.stride, *window.dilation} == {1}
    if may_round and is_plain and winograd.pays(pixels, weight_shape):
        return Algorithm.WINOGRAD
    if window.groups == 1 and set(kernel) == {1} and not any(window.padding):
        return Algorithm.POINTWISE
    if inputs == 1 and window.groups > 1:
        return Algorithm.DEPTHWISE
    is_sparse = _has_few_pixels(pixels, outputs, window)
    if window.groups == 1 and is_sparse and math.prod(kernel) <= _MAX_UNROLLED:
        return Algorithm.IM2COL
    if _cuts_patches(kernel, window):
        return Algorithm.PATCHES
    if is_sparse:
        return Algorithm.IM2COL_NCHW
    if len(kernel) == 3 and window.groups == 1 and isinstance(pixels, int):
        return Algorithm.CONV3D_AS_2D
    is_copied = isinstance(pixels, int) and _copying_pays(pixels, weight_shape, window)
    return Algorithm.IM2COL_GROUPED if is_copied else Algorithm.XLAS_OWN


def _copying_pays(pixels: int, weight_shape: Sequence[int], window: Window) -> bool:
    """Whether im2col beats XLA's convolution, which is fast only for one group with whole vectors
    of channels.
    """
    outputs, inputs, *kernel = weight_shape
    if window.groups > 1 and inputs < _MANY_CHANNELS:
        return True
    per_pixel = window.groups * inputs * math.prod(kernel)
    if pixels // math.prod(window.stride) * per_pixel > runs.PIECE_SIZE:
        return False
    return window.groups > 1 or (inputs < _VECTOR and per_pixel <= _COPIES_PER_OUTPUT * outputs)


def _has_few_pixels(pixels: Any, outputs: int, window: Window) -> bool:
    """Whether it is cheaper to rearrange the image than the weight."""
    visited = pixels // math.prod(window.stride)
    return isinstance(visited, int) and visited <= outputs // window.groups * _PIXELS_PER_OUTPUT


@CPU.replaces(convolution.convolve_channels_first)
def convolve_channels_first(x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
    """Convolve a small depthwise window in NCHW, which is quicker than transposing to NHWC and
    back.
    """
    if channels_last.is_channels_last(x) or not depthwise.suits_planes(x, weight, window):
        return context.portable_form(convolution.convolve_channels_first)(x, weight, bias, window)
    return depthwise.convolve_planes(x, weight, bias, window)


@CPU.replaces(convolution.convolve)
def convolve(x: Array, weight: Array, window: Window) -> Array:
    xlas_own = functools.partial(context.portable_form(convolution.convolve), x, weight, window)
    if 0 in (*x.shape, *weight.shape):
        return xlas_own()
    if window.transposed:
        y = _transposed(x, weight, window)
        return xlas_own() if y is None else y
    pixels = math.prod(x.shape[:-1])
    # Winograd's form holds a loop, which XLA cannot shard.
    may_round = is_float(x.dtype) and not context.current().partitioned
    match choose(pixels, weight.shape, window, may_round):
        case Algorithm.WINOGRAD:
            return winograd.convolve(x, weight, window.padding, xlas_own)
        case Algorithm.POINTWISE:
            return _as_matmul(lax.slice(x, [0] * x.ndim, x.shape, (1, *window.stride, 1)), weight)
        case Algorithm.DEPTHWISE:
            shifts = _shifts(depthwise.for_each_output(x, len(weight)), weight, window)
            return depthwise.convolve(shifts, weight)
        case Algorithm.IM2COL:
            return _by_im2col(x, weight, window, pixels // math.prod(window.stride))
        case Algorithm.PATCHES:
            return _by_patches(x, weight)
        case Algorithm.IM2COL_NCHW:
            return planes.convolve(x, weight, window)
        case Algorithm.IM2COL_GROUPED:
            return runs.convolve(x, weight, window)
        case Algorithm.CONV3D_AS_2D:
            images = volumes.images(x, weight.shape[2:], window)
            y = convolve(images, volumes.flat_weight(weight), volumes.flat_window(window))
            return y.reshape(len(x), -1, *y.shape[1:])
    return xlas_own()


def _transposed(x: Array, weight: Array, window: Window) -> Array | None:
    spans = window.spans(weight.shape[2:])
    padding = tuple(span - pad for span, pad in zip(spans, window.padding, strict=True))
    if set(window.stride) == {1} and not any(window.output_padding) and min(padding) >= 0:
        if window.groups == 1 and not any(spans):  # here the weight need not be transposed
            flat = einsum("pi,io->po", x.reshape(-1, len(weight)), weight.reshape(len(weight), -1))
            return lax.optimization_barrier(flat).reshape(*x.shape[:-1], -1)
        direct = dataclasses.replace(window, transposed=False, padding=padding)
        return convolve(x, convolution.reversed_kernel(weight, window.groups), direct)
    if not all(isinstance(size, int) for size in x.shape[1:]):
        return None
    overlaps = transposed.overlaps_of(x, weight, window)
    return transposed.convolve(x, weight, window.groups, overlaps) if overlaps.are_few else None


@CPU.replaces(convolution.weight_gradient)
def weight_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    xlas_own = context.portable_form(convolution.weight_gradient)
    if not all(isinstance(size, int) and size for size in (*x.shape, *grad.shape)):
        return xlas_own(grad, x, weight, window)
    outputs, inputs, *kernel = weight.shape
    is_dense = {window.groups, *window.stride} == {1} and min(outputs, inputs) >= _MANY_CHANNELS
    pixels = math.prod(x.shape[:-1])
    if is_dense and set(kernel) != {1} and not _has_few_pixels(pixels, outputs, window):
        if len(kernel) == 3 and not window.transposed:
            images, flat = volumes.images(x, kernel, window), volumes.flat_weight(weight)
            flat = weight_gradient(volumes.merged(grad), images, flat, volumes.flat_window(window))
            return volumes.deep_weight(flat, kernel[0])
        return xlas_own(grad, x, weight, window)
    if window.transposed:
        grad, x = x, grad
    if inputs == 1 and window.groups > 1:
        return depthwise.weight_gradient(grad, x, weight.shape, window)
    if window.groups == 1 and set(kernel) == {1} and not any(window.padding):
        x = x[:, *(slice(0, n * s, s) for n, s in zip(grad.shape[1:], window.stride, strict=False))]
        return over_rows(grad.reshape(-1, outputs), x.reshape(-1, inputs)).reshape(weight.shape)
    return planes.weight_gradient(grad, x, weight.shape, window)


def _as_matmul(columns: Array, weight: Array) -> Array:
    flat = columns.reshape(-1, columns.shape[-1])
    rows = einsum("pi,oi->po", flat, weight.reshape(len(weight), -1))
    return lax.optimization_barrier(rows).reshape(*columns.shape[:-1], -1)  # as in `matmul.matmul`


def _shifts(x: Array, weight: Array, window: Window) -> list[Array]:
    padding = [(0, 0), *((p, p) for p in window.padding), (0, 0)]
    sizes, strides, dilation = (
        (1, *each, 1) for each in (weight.shape[2:], window.stride, window.dilation)
    )
    return list(window_shifts(x, 0, sizes, strides, padding, dilation))


def _by_im2col(x: Array, weight: Array, window: Window, pixels: int) -> Array:
    shifts = _shifts(x, weight, window)
    if pixels * 4 <= len(weight) and not _is_spatial_first():
        columns = jnp.stack(shifts, -1)
        return _as_matmul(columns.reshape(*columns.shape[:-2], -1), weight)
    return _as_matmul(jnp.concatenate(shifts, -1), jnp.moveaxis(weight, 1, -1))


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
    return _as_matmul(patches.reshape(x.shape[0], *counts, -1), weight)
