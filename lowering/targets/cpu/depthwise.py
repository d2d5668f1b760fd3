"""Depthwise convolutions as fused loops. XLA:CPU's own are twenty times slower."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering.ops.common import along
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.windows import Shifts, tap_offsets, window_shifts

_TAPS_PER_LOOP = 49
#: A weight's gradient adds this many bands of the image in one loop before it stores any product.
_BANDS = 7
#: Limits within which a loop along the rows of each plane is as fast as one along the channels.
_MAX_PLANAR_TAPS, _MIN_PLANAR_ROW = 25, 8


def convolve(shifts: Sequence[Array], weight: Array) -> Array:
    taps, y = materialize(weight.reshape(len(weight), -1).T), list[Array]()
    for start in range(0, len(shifts), _TAPS_PER_LOOP):
        terms = (x * taps[tap] for tap, x in enumerate(shifts[start:][:_TAPS_PER_LOOP], start))
        y = [materialize(functools.reduce(jnp.add, (*y, *terms)))]
    return y[0]


def suits_planes(x: Array, weight: Array, window: Window) -> bool:
    is_depthwise = 1 < window.groups == weight.shape[0] == x.shape[1] and not window.transposed
    has_long_rows = isinstance(x.size, int) and x.size > 0 and x.shape[-1] >= _MIN_PLANAR_ROW
    is_small = math.prod(weight.shape[2:]) <= _MAX_PLANAR_TAPS and set(window.stride) == {1}
    return is_depthwise and has_long_rows and is_small


def convolve_planes(x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
    """A depthwise convolution in NCHW."""
    padding = [(0, 0), (0, 0), *((p, p) for p in window.padding)]
    sizes, dilation = (1, 1, *weight.shape[2:]), (1, 1, *window.dilation)
    shifts = window_shifts(widen(x), 0, sizes, None, padding, dilation)
    taps = widen(weight).reshape(len(weight), -1).T
    terms = [shift * along(tap, 1, x.ndim) for shift, tap in zip(shifts, taps, strict=True)]
    terms += [] if bias is None else [along(widen(bias), 1, x.ndim)]
    return materialize(functools.reduce(jnp.add, terms))


def for_each_output(x: Array, outputs: int) -> Array:
    return jnp.repeat(x, outputs // x.shape[-1], -1) if outputs > x.shape[-1] else x


def weight_gradient(grad: Array, x: Array, shape: Sequence[int], window: Window) -> Array:
    shifts = Shifts(for_each_output(x, shape[0]), 1, window.padding, window.stride)
    offsets, grad = tap_offsets(shape[2:], window.dilation), materialize(grad)
    length, *others = grad.shape[1:-1]
    next_row = np.array([window.stride[0], *(0 for _ in others)])

    def of_bands(starts: range) -> Array:
        height = starts.step
        matmuls = (
            shifts.at(offsets + start * next_row, (height, *others), 2)
            * grad[:, start : start + height, None]
            for start in starts
        )
        # The taps lie inside the rows, so that all but the first find their row in cache.
        bands = materialize(functools.reduce(jnp.add, matmuls))
        return bands.reshape(-1, len(offsets), math.prod(others), shape[0]).sum((0, 2))

    height = -(-length // _BANDS)
    whole = length - length % height
    parts = range(0, whole, height), range(whole, length, max(length - whole, 1))
    return functools.reduce(jnp.add, map(of_bands, filter(None, parts))).T.reshape(shape)
