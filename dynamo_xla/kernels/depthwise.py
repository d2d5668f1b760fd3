"""Depthwise convolution of NHWC images, with channels along the vector lanes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels.convolution import Axis
from dynamo_xla.kernels.epilogue import Output, Step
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
    tasks,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, launch, require_equal

#: A row of taps is unrolled.
MAX_TAPS_ACROSS = 32
#: Neighbours along a row share their loads.
_TILE_PIXELS = 8
_TASK_PIXELS, _MAX_PARTIAL_SUMS = 256, 32


class Image(NamedTuple):
    data: Buffer
    batch: Size
    channels: Size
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

    def rows(self) -> Iterator[tuple[Value, Pointer]]:
        """Loop over the rows of taps that lie inside the image, as (number, the image's row)."""
        image, down = self._image, self._image.down
        for tap in loop(down.taps):
            y = down.first_tap(self._y) + tap * down.dilation
            with when((y >= 0) & (y < down.size)):
                yield (
                    tap,
                    image.data + (self._n * down.size + y) * image.across.size * image.channels,
                )

    def values(self, row: Pointer, tail: Tail) -> Iterator[tuple[int, int, Value]]:
        """(pixel, tap, the vector that they meet)."""
        for at, readers in enumerate(self._readers.values()):
            vector = ((row + self._offsets[at]).load(tail).bits() & self._masks[at]).as_float()
            yield from ((pixel, tap, vector) for pixel, tap in readers)


def _depthwise(image: Image, weight: Pointer, out: Output, task_lines: Value, *, row: Row) -> None:
    channels, width = image.channels, image.across.positions
    lines, finished = image.batch * image.down.positions, local(_TILE_PIXELS * lanes())
    for (task,) in tasks(ceil_div(lines, task_lines)):
        for line in loop(task * task_lines, minimum((task + 1) * task_lines, lines)):
            for x in loop(0, width, _TILE_PIXELS):
                tile = _Tile(image, row, line, x, _TILE_PIXELS)
                for channel, tail in vectors(channels):
                    sums = [Variable(splat(0.0)) for _ in range(_TILE_PIXELS)]
                    for tap_y, start in tile.rows():
                        own = weight + (tap_y * row.taps * channels + channel)
                        taps = [(own + tap * channels).load(tail) for tap in range(row.taps)]
                        for pixel, tap, vector in tile.values(start + channel, tail):
                            sums[pixel].set(fma(vector, taps[tap], sums[pixel]))
                    for pixel, total in enumerate(sums):
                        (finished + pixel * lanes()).store(total)
                    for at in loop(minimum(width - x, _TILE_PIXELS)):
                        out.put(
                            (finished + at * lanes()).load(), line * width + x + at, channel, tail
                        )


def _depthwise_weight_gradient(
    image: Image, grad: Pointer, out: Pointer, task_lines: Value, *, row: Row
) -> None:
    channels, width = image.channels, image.across.positions
    lines, size = image.batch * image.down.positions, image.down.taps * row.taps * channels
    for (task,) in tasks(ceil_div(lines, task_lines)):
        own = out + task * size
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
                        for tap_y, source in tile.rows():
                            sums = [splat(0.0)] * row.taps
                            for pixel, tap, vector in tile.values(source + channel, tail):
                                sums[tap] = fma(vector, grads[pixel], sums[tap])
                            for tap, total in enumerate(sums):
                                place = own + ((tap_y * row.taps + tap) * channels + channel)
                                place.store(place.load(tail) + total, tail)


def _settings(x: Array, down: Axis, across: Axis) -> dict[str, Any]:
    outputs = len(x) * down.positions * across.positions * x.shape[-1]
    row = Row(across.taps, across.stride, across.dilation)
    return {"work": 4 * outputs * down.taps * across.taps, "row": row}


def convolve(
    x: Array, weight: Array, down: Axis, across: Axis, dtype: Any, steps: tuple[Step, ...] = ()
) -> Array:
    """Convolve each channel with its own filter, summing in float32, and then `steps`."""
    channels = x.shape[-1]
    require_equal((weight.size, channels * down.taps * across.taps))
    by_tap = weight.reshape(channels, -1).T.astype(np.float32)
    out = Output.of((len(x), down.positions, across.positions, channels), dtype, steps)
    image, lines = (
        Image(x, len(x), channels, down, across),
        ceil_div(_TASK_PIXELS, across.positions),
    )
    lines = min(lines, ceil_div(len(x) * down.positions, 8))
    return launch(_depthwise, image, by_tap, out, lines, **_settings(x, down, across))[0]


def weight_gradient(grad: Array, x: Array, down: Axis, across: Axis) -> Array:
    """The gradient of `convolve`'s weight, in float32 and in OIHW."""
    channels, lines = x.shape[-1], len(x) * down.positions
    require_equal((grad.size, lines * across.positions * channels))
    task_lines = max(ceil_div(lines, _MAX_PARTIAL_SUMS), min(ceil_div(64, across.positions), lines))
    parts = Result((ceil_div(lines, task_lines), down.taps, across.taps, channels))
    image = Image(x, len(x), channels, down, across)
    (sums,) = launch(
        _depthwise_weight_gradient, image, grad, parts, task_lines, **_settings(x, down, across)
    )
    return sums.sum(0).transpose(2, 0, 1)[:, None]
