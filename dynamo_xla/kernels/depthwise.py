"""Depthwise convolution of NHWC images, with channels along the vector lanes.

It also takes narrow groups: each of a group's channels in turn is spread over its outputs' lanes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.kernels import isa, tiles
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

    def filter_size(self, row: "Row") -> Any:
        """Filters lie as [vector of outputs, tap down, channel of the group, tap across, lane]."""
        return self.down.taps * row.taps * (1 if self.group is None else self.group)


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
        self._zeros = local(_MAX_GROUP + lanes(), image.data.dtype)
        for at in range(0, _MAX_GROUP if image.has_wide_groups else 0, lanes()):
            (self._zeros + at).store(0.0)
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
                pixels = [row + first + self._offsets[at] for at in range(len(self._readers))]
                if image.has_wide_groups:  # a scalar is spread as it is loaded, so no mask fits in
                    pixels = [
                        x.unless(self._masks[at] == 0, self._zeros) for at, x in enumerate(pixels)
                    ]
                for channel in [0] if group is None else loop(group):
                    number = tap if group is None else tap * group + channel
                    yield number, self._meetings(pixels, channel, tail)

    def _meetings(self, pixels: list[Pointer], channel: Any, tail: Tail) -> _Meetings:
        for at, readers in enumerate(self._readers.values()):
            if self._image.has_wide_groups:
                vector = splat(pixels[at][channel])
            else:
                vector = (pixels[at].load(tail).bits() & self._masks[at]).as_float()
                if self._image.group is not None:
                    vector = permuted(vector, (iota() & -self._image.group) + channel)
            yield from ((number, tap, vector) for number, tap in readers)


def _depthwise(image: Image, weight: Pointer, out: Output, task_lines: Value, *, row: Row) -> None:
    channels, width, depth = image.channels, image.across.positions, image.filter_size(row)
    lines, finished = image.batch * image.down.positions, local(_TILE_PIXELS * lanes())
    for (task,) in tasks(ceil_div(lines, task_lines)):
        for line in loop(task * task_lines, minimum((task + 1) * task_lines, lines)):
            for x in loop(0, width, _TILE_PIXELS):
                tile = _Tile(image, row, line, x, _TILE_PIXELS)
                for channel, tail in vectors(channels):
                    sums = [Variable(splat(0.0)) for _ in range(_TILE_PIXELS)]
                    for number, values in tile.rows(channel, tail):
                        own = weight + (channel * depth + number * row.taps * lanes())
                        taps = [(own + tap * lanes()).load() for tap in range(row.taps)]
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
    channels, width, depth = image.channels, image.across.positions, image.filter_size(row)
    lines, blocks = image.batch * image.down.positions, ceil_div(channels, lanes())
    size = blocks * depth * lanes()
    for (task,) in tasks(count):
        own = parts + task * size
        tiles.clear(own, size)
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
                                place = own + (
                                    channel * depth + (number * row.taps + tap) * lanes()
                                )
                                place.store(place.load() + total)
    for (block,) in tasks(blocks):
        for at in loop(block * depth * lanes(), (block + 1) * depth * lanes(), lanes()):
            total = Variable(splat(0.0))
            for part in loop(count):
                total.set(total + (parts + (part * size + at)).load())
            (out + at).store(total)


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
    width = isa.current().lanes
    filters = jnp.pad(lax.collapse(filters, 0, 2), [(0, -out.stride % width), (0, 0), (0, 0)])
    blocks = ceil_div(out.stride, width)  # a phase of a transposed convolution may have no taps
    by_tap = filters.reshape(blocks, width, group, down.taps, across.taps).transpose(0, 3, 2, 4, 1)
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
    width = isa.current().lanes
    shape = ceil_div(channels, width), down.taps, channels // groups, across.taps, width
    results = Result(shape), Result((count, *shape))
    image, settings = _described(x, grad.shape[-1], sliding)
    sums, _ = launch(
        _depthwise_weight_gradient, image, grad, *results, count, task_lines, **settings
    )
    return lax.collapse(sums.transpose(0, 4, 2, 1, 3), 0, 2)[:channels]
