"""Depthwise convolution of NCHW images, with pixels along the vector lanes.

Each plane is copied into a buffer with a border of zeros, split by the phases of the stride. There
a tap is one offset from every result, and the results are one long row, with some spare ones.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    ceil_div,
    fma,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    splat,
    vectors,
    when,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, launch, require_equal
from dynamo_xla.kernels.rows import Rows
from dynamo_xla.kernels.sliding import Axis, Sliding

#: The buffer, which is on the stack, and what whole tiles may run past its end.
_ROOM, _OVERRUN = 1 << 15, 256
_TILE_VECTORS = 8
#: In a smaller plane most results would be spare ones.
MIN_PIXELS = 100


class _Planes(NamedTuple):
    data: Buffer
    down: Axis
    across: Axis
    #: Of one phase in the buffer.
    height: Size
    width: Size
    #: Where each tap's value for the first result lies in the buffer.
    offsets: Buffer

    @classmethod
    def of(cls, x: Array, sliding: Sliding) -> "_Planes":
        down, across = sliding[:2]
        height, width = (a.positions + (a.taps - 1) * a.dilation // a.stride for a in sliding[:2])
        (row, row_phase), (column, column_phase) = (
            np.divmod(np.arange(a.taps) * a.dilation, a.stride) for a in sliding[:2]
        )
        phases = row_phase[:, None] * across.stride + column_phase
        offsets = (phases * height + row[:, None]) * width + column
        return cls(x, down, across, height, width, offsets.ravel())

    @property
    def room(self) -> Size:
        return self.down.stride * self.across.stride * self.height * self.width

    @property
    def results(self) -> Size:
        return (self.down.positions - 1) * self.width + self.across.positions

    def copy(self, plane: Value, buffer: Pointer, *, is_strided: bool) -> None:
        """Into a buffer whose border is zero. A row spills only zeros, into later ones."""
        down, across = self.down, self.across
        for phase in loop(down.stride * across.stride):
            top, start, stop = _inside(down, phase // across.stride, self.height)
            left, first, last = _inside(across, phase % across.stride, self.width)
            for row in loop(start, stop):
                source = self.data + (
                    (plane * down.size + top + row * down.stride) * across.size + left
                )
                own = buffer + (phase * self.height + row) * self.width
                if is_strided:
                    for at in loop(first, last):
                        own[at] = source[at * across.stride]
                else:
                    for at, tail in vectors(maximum(last - first, 0)):
                        (own + first + at).store((source + first + at).load(tail))


def _inside(axis: Axis, phase: Value, count: Value) -> tuple[Value, Value, Value]:
    """The pixel at a phase's place 0, and the range of its `count` places that are in the image."""
    origin = phase - axis.padding
    start, stop = (ceil_div(maximum(edge - origin, 0), axis.stride) for edge in (0, axis.size))
    return origin, start, minimum(stop, count)


def _zeros(count: Value) -> Pointer:
    buffer = local(_ROOM + 2 * _OVERRUN)
    tiles.clear(buffer, count + _OVERRUN)
    return buffer


def _planar(
    image: _Planes,
    weight: Pointer,
    bias: Pointer | None,
    channels: Value,
    planes: Rows,
    y: Pointer,
    *,
    is_strided: bool,
) -> None:
    taps, length = image.down.taps * image.across.taps, image.across.positions
    buffer, flat = _zeros(image.room), local(_ROOM + _OVERRUN)
    for plane in planes.in_parallel():
        image.copy(plane, buffer, is_strided=is_strided)
        channel = plane % channels
        for at in loop(0, image.results, _TILE_VECTORS * lanes()):
            first = splat(0.0 if bias is None else bias[channel])
            sums = [Variable(first) for _ in range(_TILE_VECTORS)]
            for tap in loop(taps):
                source, factor = buffer + at + image.offsets[tap], weight[channel * taps + tap]
                for v, total in enumerate(sums):
                    total.set(fma((source + v * lanes()).load(), factor, total))
            for v, total in enumerate(sums):
                (flat + at + v * lanes()).store(total)
        for row in loop(image.down.positions):
            out, own = y + (plane * planes.length + row * length), flat + row * image.width
            # A masked store is slow on some processors, so the last vector overlaps instead.
            with when(length >= lanes()):
                for at in loop(0, length, lanes()):
                    start = minimum(at, length - lanes())
                    (out + start).store((own + start).load())
            with when(length < lanes()):
                out.store(own.load(), tiles.tail_at(0, length))


def _products(x: Pointer, masks: Pointer, grad: Pointer, at: Value, _: Tail) -> list[Value]:
    masked = (x + at).load().bits() & (masks + at).load().bits()
    return [masked.as_float() * (grad + at).load()]


def _planar_weight_gradient(
    image: _Planes, grad: Pointer, planes: Rows, out: Pointer, *, is_strided: bool
) -> None:
    taps, length = image.down.taps * image.across.taps, image.across.positions
    buffer, flat, masks = _zeros(image.room), _zeros(image.results), _zeros(image.results)
    # Spare results are masked, as zero times infinity would be NaN.
    for row in loop(image.down.positions):
        for at, tail in vectors(length):
            (masks.view("int32") + (row * image.width + at)).store(-1, tail)
    for plane in planes.in_parallel():
        image.copy(plane, buffer, is_strided=is_strided)
        by_row = tiles.reader(grad + plane * planes.length, length)
        tiles.copy(flat, image.width, by_row, image.down.positions, length)
        for tap in loop(taps):
            products = functools.partial(_products, buffer + image.offsets[tap], masks, flat)
            (out[plane * taps + tap],) = planes._replace(length=image.results).sums(products)


def suits(x: Array, sliding: Sliding) -> bool:
    """`x` is [image, channel, row, column]."""
    fits = _Planes.of(x, sliding).room <= _ROOM and sliding.positions >= MIN_PIXELS
    return fits and x.shape[1] == sliding.groups > 1


def _launch(body: Any, x: Array, sliding: Sliding, *rest: Any) -> Array:
    require_equal(
        (x.shape[2:], (sliding.down.size, sliding.across.size)), (suits(x, sliding), True)
    )
    work = len(x) * x.shape[1] * sliding.positions * (sliding.taps + 8) * 2
    return launch(
        body, _Planes.of(x, sliding), *rest, work=work, is_strided=sliding.across.stride > 1
    )[0]


def convolve(x: Array, weight: Array, bias: Array | None, sliding: Sliding, dtype: Any) -> Array:
    channels = x.shape[1]
    require_equal(
        (weight.size, channels * sliding.taps), (channels if bias is None else bias.size, channels)
    )
    y = Result((*x.shape[:2], sliding.down.positions, sliding.across.positions), dtype)
    return _launch(_planar, x, sliding, weight, bias, channels, Rows.of(y, sliding.positions), y)


def weight_gradient(grad: Array, x: Array, sliding: Sliding) -> Array:
    """The gradient of `convolve`'s weight, in float32, as [channel, tap]."""
    require_equal((grad.size, len(x) * x.shape[1] * sliding.positions))
    planes, out = Rows.of(grad, sliding.positions), Result((*x.shape[:2], sliding.taps))
    return _launch(_planar_weight_gradient, x, sliding, grad, planes, out).sum(0)
