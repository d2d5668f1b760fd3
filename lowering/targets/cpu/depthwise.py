"""Convolutions of each channel alone, as fused loops. XLA:CPU's own is twenty times slower."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.targets.cpu.layouts import stored
from dynamo_xla.lowering.targets.cpu.windows import Shifts, tap_offsets

_TAPS_PER_LOOP = 49
#: A weight's gradient adds this many bands of the image in one loop before it stores any product.
_BANDS = 14


def convolve(shifts: Sequence[Array], weight: Array) -> Array:
    taps, y = stored(weight.reshape(len(weight), -1).T), list[Array]()
    for start in range(0, len(shifts), _TAPS_PER_LOOP):
        terms = (x * taps[tap] for tap, x in enumerate(shifts[start:][:_TAPS_PER_LOOP], start))
        y = [stored(functools.reduce(jnp.add, (*y, *terms)))]
    return y[0]


def for_each_output(x: Array, outputs: int) -> Array:
    return jnp.repeat(x, outputs // x.shape[-1], -1) if outputs > x.shape[-1] else x


def weight_gradient(grad: Array, x: Array, shape: Sequence[int], window: Window) -> Array:
    shifts = Shifts(for_each_output(x, shape[0]), 1, window.padding, window.stride)
    offsets, grad = tap_offsets(shape[2:], window.dilation), stored(grad)
    length, *others = grad.shape[1:-1]
    next_row = np.array([window.stride[0], *(0 for _ in others)])

    def of_bands(starts: range) -> Array:
        height = starts.step
        products = (
            shifts.at(offsets + start * next_row, (height, *others), 0)
            * grad[:, start : start + height]
            for start in starts
        )
        return (
            stored(functools.reduce(jnp.add, products)).reshape(len(offsets), -1, shape[0]).sum(1)
        )

    height = -(-length // _BANDS)
    whole = length - length % height
    parts = range(0, whole, height), range(whole, length, max(length - whole, 1))
    return functools.reduce(jnp.add, map(of_bands, filter(None, parts))).T.reshape(shape)
