"""Convolution as a plain matmul with the im2col matrix, for images with few pixels.

The matrix is [pixel, (channel, tap)], which is the order of the weight. So the weight is streamed
from where it lies, where an implicit matmul would first pack all of it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.convolution import positions
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    ceil_div,
    local,
    loop,
    minimum,
    tasks,
    vectors,
    when,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.matmul import Matrix, TrueSizes, matmul
from dynamo_xla.kernels.sliding import Axis, Sliding

#: A matrix that is more times the weight's size takes longer to make than the weight to pack.
MAX_RATIO = 4
_TASK_PIXELS, _TASK_CHANNELS = 4, 512
#: Moving an element by itself takes as long as about so many multiply-adds.
_SCALAR_COST = 16


def pays(pixels: int, weight: Array, sliding: Sliding) -> bool:
    """`pixels` are the matrix's rows. With one tap it is no larger than an image."""
    return sliding.groups == 1 and (sliding.taps == 1 or pixels <= MAX_RATIO * len(weight))


def _pixels(down: Axis, across: Axis, images: Value) -> Iterator[tuple[Value, ...]]:
    """Share out a batch's windows, as (number, image, row, column)."""
    count = images * down.positions * across.positions
    for (task,) in tasks(ceil_div(count, _TASK_PIXELS)):
        first = task * _TASK_PIXELS
        for at, *place in positions(down, across, first, minimum(count - first, _TASK_PIXELS)):
            yield first + at, *place


def _im2col(
    x: Pointer, down: Axis, across: Axis, images: Value, channels: Value, out: Pointer, *, one: bool
) -> None:
    taps, bits = down.taps * across.taps, f"int{8 * x.element_bytes}"
    for pixel, n, y, column in _pixels(down, across, images):
        for tap_y in loop(down.taps):
            for tap_x in loop(across.taps):
                v = down.first_tap(y) + tap_y * down.dilation
                h = across.first_tap(column) + tap_x * across.dilation
                is_inside = (v >= 0) & (v < down.size) & (h >= 0) & (h < across.size)
                source = x + ((n * down.size + v) * across.size + h) * channels
                own = out + (pixel * channels * taps + tap_y * across.taps + tap_x)
                with when(is_inside):
                    for at, tail in vectors(channels) if one else ():
                        (own + at).store((source + at).load(tail), tail)
                    for at in () if one else loop(channels):
                        own.view(bits)[at * taps] = source.view(bits)[at]
                with when(~is_inside):
                    for at in loop(channels):
                        own.view(bits)[at * taps] = 0


def _taps_that_reach(axis: Axis, position: Value) -> Iterator[tuple[Value, Value]]:
    """Of a transposed convolution: loop over (tap, the pixel that it takes to `position`)."""
    for tap in loop(axis.taps):
        distance = position + axis.padding - tap * axis.dilation
        with when(distance >= 0):
            pixel = distance // axis.stride
            with when((pixel * axis.stride == distance) & (pixel < axis.size)):
                yield tap, pixel


def _col2im(columns: Pointer, down: Axis, across: Axis, images: Value, out: Output) -> None:
    taps, channels, sums = down.taps * across.taps, out.stride, local(_TASK_CHANNELS)
    for pixel, n, y, x in _pixels(down, across, images):
        for first in loop(0, channels, _TASK_CHANNELS):
            count = minimum(channels - first, _TASK_CHANNELS)
            tiles.clear(sums, count)
            for tap_y, v in _taps_that_reach(down, y):
                for tap_x, h in _taps_that_reach(across, x):
                    row = (n * down.size + v) * across.size + h
                    own = columns + ((row * channels + first) * taps + tap_y * across.taps + tap_x)
                    for at in loop(count):
                        sums[at] = sums[at] + own[at * taps]
            out.write(sums, 0, pixel, first, 1, count)


def _matrix(x: Array, sliding: Sliding) -> Array:
    sliding.require(x)
    require_equal((sliding.groups, 1))
    shape = len(x) * sliding.positions, x.shape[-1] * sliding.taps
    given = x, sliding.down, sliding.across, len(x), x.shape[-1], Result(shape, x.dtype)
    return launch(_im2col, *given, work=_SCALAR_COST * math.prod(shape), one=sliding.taps == 1)[0]


def convolve(
    x: Array, weight: Array, sliding: Sliding, dtype: Any, steps: tuple[Step, ...] = ()
) -> Array:
    """Convolve an NHWC image. The result is [pixel, output]."""
    require_equal((math.prod(weight.shape[1:]), x.shape[-1] * sliding.taps))
    filters = Matrix(weight.reshape(len(weight), -1), is_transposed=True)
    true = TrueSizes(rows=sliding.true_pixels(sliding.positions))
    return matmul(Matrix(_matrix(x, sliding)), filters, dtype, steps, true)


def convolve_transposed(
    x: Array, weight: Array, sliding: Sliding, dtype: Any, steps: tuple[Step, ...] = ()
) -> Array:
    """The same for a transposed convolution, whose weight is [channel, output, *tap]."""
    sliding.require(x)
    require_equal((math.prod(weight.shape[2:]), sliding.taps), (sliding.groups, 1))
    pixels, filters = x.reshape(-1, x.shape[-1]), weight.reshape(len(weight), -1)
    true = TrueSizes(rows=sliding.true_pixels(len(pixels) // len(x)))
    columns = matmul(Matrix(pixels), Matrix(filters), np.float32, true=true)
    out = Output.of((len(x) * sliding.positions, weight.shape[1]), dtype, steps)
    given = columns, sliding.down, sliding.across, sliding.true_images(x), out
    return launch(_col2im, *given, work=_SCALAR_COST * columns.size)[0]


def weight_gradient(grad: Array, x: Array, sliding: Sliding) -> Array:
    """The gradient of `convolve`'s weight, in float32, as [output, (channel, tap)]."""
    by_pixel = Matrix(grad.reshape(-1, grad.shape[-1]), is_transposed=True)
    true = TrueSizes(depth=sliding.true_pixels(sliding.positions))
    return matmul(by_pixel, Matrix(_matrix(x, sliding)), np.float32, true=true)
