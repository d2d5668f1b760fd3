"""Depthwise convolution of NHWC images, with channels along the vector lanes.

It also takes narrow groups: each of a group's channels in turn is spread over its outputs' lanes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import isa
from dynamo_xla.kernels.epilogue import Output
from dynamo_xla.kernels.filters import Weight
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    ceil_div,
    fma,
    iota,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    permuted,
    splat,
    tasks,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, launch, require_equal
from dynamo_xla.kernels.sliding import Axis, Sliding

#: A row of taps is unrolled.
_MAX_TAPS_ACROSS = 32
#: With wider groups, im2col pays.
_MAX_GROUP = 24
#: Neighbours along a row share their loads.
_TILE_PIXELS = 8
_TASK_PIXELS, _MAX_PARTIAL_SUMS = 256, 32
#: A pixel of a tile, a tap, and the vector in which they meet.
_Meetings = Iterator[tuple[int, int, Value]]


class Image(NamedTuple):
    data: Buffer
    batch: Size
    channels: Size
    #: The channels in a group, or None for one.
    group: Size
    #: Whether a group is made of whole vectors, rather than a vector of whole groups.
    has_wide_groups: bool
    down: Axis
    across: Axis


class Row(NamedTuple):
    """The taps along a row, known at compile time."""

    taps: int
    stride: int
    dilation: int

    def columns(self, pixels: int) -> dict[int, list[tuple[int, int]]]:
        """For each column that some pixels' windows cover, the (pixel, tap) pairs that read it."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in np.ndindex(pixels, self.taps):
            readers.setdefault(pixel * self.stride + tap * self.dilation, []).append((pixel, tap))
        return dict(sorted(readers.items()))


class _Tile:
    """The windows of some neighbouring pixels in one row of the result."""

    def __init__(self, image: Image, row: Row, line: Value, first: Value, pixels: int) -> None:
        self._image, self._readers = image, row.columns(pixels)
        self._n, self._y = line // image.down.positions, line % image.down.positions
        # A column in the padding reads its nearest neighbour, and masks that to zero.
        self._offsets, self._masks = (
            local(len(self._readers), "int64"),
            local(len(self._readers), "int32"),
        )
        for at, column in enumerate(self._readers):
            x = image.across.first_tap(first) + column
            nearest = minimum(maximum(x, 0), image.across.size - 1)
            self._offsets[at], self._masks[at] = (
                nearest * image.channels,
                where(x == nearest, -1, 0),
            )

    def rows(self, first: Value, tail: Tail) -> Iterator[tuple[Value, _Meetings]]:
        """Loop over the rows of taps that lie inside the image, and over a group's channels.

        Yields the number of that pair, and what it gives the vector of outputs from `first`.
        """
        image, down, group = self._image, self._image.down, self._image.group
        first = first // group * group if image.has_wide_groups else first
        for tap in loop(down.taps):
            y = down.first_tap(self._y) + tap * down.dilation
            with when((y >= 0) & (y < down.size)):
                row = image.data + (self._n * down.size + y) * image.across.size * image.channels
                for channel in [0] if group is None else loop(group):
                    number = tap if group is None else tap * group + channel
                    yield number, self._meetings(row + first, channel, tail)

    def _meetings(self, row: Pointer, channel: Any, tail: Tail) -> _Meetings:
        image = self._image
        for at, readers in enumerate(self._readers.values()):
            pixel = row + self._offsets[at]
            vector = splat(pixel[channel]) if image.has_wide_groups else pixel.load(tail)
            vector = (vector.bits() & self._masks[at]).as_float()
            if image.group is not None and not image.has_wide_groups:
                vector = permuted(vector, (iota() & -image.group) + channel)
            yield from ((number, tap, vector) for number, tap in readers)


def _depthwise(image: Image, weight: Pointer, out: Output, task_lines: Value, *, row: Row) -> None:
    channels, width = image.channels, image.across.positions
    lines, finished = image.batch * image.down.positions, local(_TILE_PIXELS * lanes())
    for (task,) in tasks(ceil_div(lines, task_lines)):
        for line in loop(task * task_lines, minimum((task + 1) * task_lines, lines)):
            for x in loop(0, width, _TILE_PIXELS):
                tile = _Tile(image, row, line, x, _TILE_PIXELS)
                for channel, tail in vectors(channels):
                    sums = [Variable(splat(0.0)) for _ in range(_TILE_PIXELS)]
                    for number, values in tile.rows(channel, tail):
                        own = weight + (number * row.taps * channels + channel)
                        taps = [(own + tap * channels).load(tail) for tap in range(row.taps)]
                        for pixel, tap, vector in values:
                            sums[pixel].set(fma(vector, taps[tap], sums[pixel]))
                    for pixel, total in enumerate(sums):
                        (finished + pixel * lanes()).store(total)
                    for at in loop(minimum(width - x, _TILE_PIXELS)):
                        place = out.start_of(line * width + x + at)
                        out.put((finished + at * lanes()).load(), place, channel, tail)


def _depthwise_weight_gradient(
    image: Image,
    grad: Pointer,
    out: Pointer,
    parts: Pointer,
    count: Value,
    task_lines: Value,
    *,
    row: Row,
) -> None:
    channels, width = image.channels, image.across.positions
    lines, size = image.batch * image.down.positions, image.down.taps * row.taps * channels
    size = size if image.group is None else size * image.group
    for (task,) in tasks(count):
        own = parts + task * size
        for at, tail in vectors(size):
            (own + at).store(0.0, tail)
        for line in loop(task * task_lines, minimum((task + 1) * task_lines, lines)):
            # No tile reaches past the row: zero times infinity would be NaN.
            whole = width // 7 * 7
            for first, stop, pixels in ((0, whole, 7), (whole, width, 1)):
                for x in loop(first, stop, pixels):
                    tile, start = (
                        _Tile(image, row, line, x, pixels),
                        grad + (line * width + x) * channels,
                    )
                    for channel, tail in vectors(channels):
                        grads = [
                            (start + (p * channels + channel)).load(tail) for p in range(pixels)
                        ]
                        for number, values in tile.rows(channel, tail):
                            sums = [splat(0.0)] * row.taps
                            for pixel, tap, vector in values:
                                sums[tap] = fma(vector, grads[pixel], sums[tap])
                            for tap, total in enumerate(sums):
                                place = own + ((number * row.taps + tap) * channels + channel)
                                place.store(place.load(tail) + total, tail)
    for (task,) in tasks(size // channels):
        for channel, tail in vectors(channels):
            at, total = task * channels + channel, Variable(splat(0.0))
            for part in loop(count):
                total.set(total + (parts + (part * size + at)).load(tail))
            (out + at).store(total, tail)


def suits(channels: int, outputs: int, sliding: Sliding) -> bool:
    group = channels // sliding.groups
    width = isa.current().lanes
    is_narrow = width % group == 0 or (group % width == 0 and group <= _MAX_GROUP)
    return (
        is_narrow
        and channels == outputs
        and sliding.groups > 1
        and sliding.across.taps <= _MAX_TAPS_ACROSS
    )


def _described(x: Array, outputs: int, sliding: Sliding) -> tuple[Image, dict[str, Any]]:
    channels, (down, across, groups, _) = x.shape[-1], sliding
    sliding.require(x)
    require_equal((suits(channels, outputs, sliding), True))
    group = channels // groups
    grouping = group if group > 1 else None, group >= isa.current().lanes
    image = Image(x, sliding.true_images(x), channels, *grouping, down, across)
    work = (3 + group) * len(x) * sliding.positions * channels * sliding.taps
    return image, {"work": work, "row": Row(across.taps, across.stride, across.dilation)}


def convolve(x: Array, weight: Weight, sliding: Sliding, out: Output) -> Array:
    """Convolve an NHWC image, summing in float32."""
    weight.require(x, sliding, out.stride)
    out.require(len(x) * sliding.positions)
    (down, across, groups, _), group = sliding, weight.stored.shape[1]
    filters = weight.stored.reshape(groups, group, group, -1)
    filters = filters if weight.chosen is None else filters[..., weight.taps]
    filters = filters.swapaxes(1, 2) if weight.is_transposed else filters
    by_tap = filters.reshape(out.stride, group, down.taps, across.taps).transpose(2, 1, 3, 0)
    lines = min(ceil_div(_TASK_PIXELS, across.positions), ceil_div(len(x) * down.positions, 8))
    image, settings = _described(x, out.stride, sliding)
    return launch(_depthwise, image, by_tap.astype(np.float32), out, lines, **settings)[0]


def weight_gradient(grad: Array, x: Array, sliding: Sliding) -> Array:
    """The gradient of `convolve`'s weight, in float32 and in OIHW."""
    (down, across, groups, _), channels = sliding, x.shape[-1]
    lines = len(x) * down.positions
    require_equal((grad.size, lines * across.positions * channels))
    task_lines = max(ceil_div(lines, _MAX_PARTIAL_SUMS), min(ceil_div(64, across.positions), lines))
    count = ceil_div(lines, task_lines)
    shape = down.taps, channels // groups, across.taps, channels
    results = Result(shape), Result((count, *shape))
    image, settings = _described(x, grad.shape[-1], sliding)
    sums, _ = launch(
        _depthwise_weight_gradient, image, grad, *results, count, task_lines, **settings
    )
    return sums.transpose(3, 1, 0, 2)
