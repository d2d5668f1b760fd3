"""Convolution of NHWC images as an implicit matmul: im2col is made a block at a time, in cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels.epilogue import Output
from dynamo_xla.kernels.filters import Filters, Weight
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    count_on,
    iota,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, require_equal
from dynamo_xla.kernels.matmul import Grid, can_pair, launch_matmul
from dynamo_xla.kernels.operands import BLOCK_ROWS, BLOCK_STRIDE, Block, Dense
from dynamo_xla.kernels.prefetch import Region
from dynamo_xla.kernels.sliding import Axis, Sliding
from dynamo_xla.kernels.tiles import Strided, copy_transposed

#: How far along a row of windows the image is prefetched.
_PIXELS_AHEAD = 8


def positions(down: Axis, across: Axis, first: Any, count: Any) -> Iterator[tuple[Value, ...]]:
    """Loop over `count` of a batch's windows, as (number among them, image, row, column)."""
    line = first // across.positions
    n, y, x = map(
        Variable, (line // down.positions, line % down.positions, first % across.positions)
    )
    for number in loop(count):
        yield number, n.get(), y.get(), x.get()
        count_on((x, across.positions), (y, down.positions), (n, None))


class Patches(NamedTuple):
    """An image's im2col matrix, [pixel, (tap, channel)], with the groups as its batch.

    A row is made of *runs* that are contiguous in the image: the channels of one tap, or those of
    a whole row of taps if nothing lies between them. Channels count 32-bit words if they are
    the depth and `paired`.
    """

    image: Buffer
    down: Axis
    across: Axis
    channels: Size
    group_channels: Size
    taps_in_run: Size
    #: Whether the matmul sums over pixels, as a weight's gradient does.
    depth_major: bool
    paired: bool

    @classmethod
    def of(cls, x: Array, sliding: Sliding, *, depth_major: bool, paired: bool) -> "Patches":
        channels, (down, across, groups, _) = x.shape[-1] >> (paired and not depth_major), sliding
        taps_in_run = across.taps if groups == across.dilation == 1 else 1
        return cls(x, down, across, channels, channels // groups, taps_in_run, depth_major, paired)

    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        index, depth = (block.index, block.count), (block.k, block.depth)
        if self.depth_major and self.paired:
            self._pair_pixels(block, buffer)
            return Strided(buffer, BLOCK_STRIDE, is_padded=True)
        if self.depth_major:
            self._copy(buffer, BLOCK_ROWS, block.batch, *depth, *index)
            return Strided(buffer, 1, BLOCK_ROWS, is_padded=True)
        self._copy(buffer, BLOCK_STRIDE, block.batch, *index, *depth)
        return Strided(buffer, BLOCK_STRIDE, is_padded=True)

    def _pair_pixels(self, block: Block, buffer: Pointer) -> None:
        wide = local((2 * lanes() + 1) * BLOCK_ROWS)

        def read(pair: Value, column: Value, tail: Tail) -> Value:
            low, high = (wide + ((2 * pair + n) * BLOCK_ROWS + column) for n in (0, 1))
            return (low.load(tail).bits() >> 16 | high.load(tail).bits()).as_float()

        for k in loop(0, block.depth, lanes()):
            pairs = minimum(block.depth - k, lanes())
            pixels = 2 * (block.k + k), 2 * pairs
            self._copy(wide, BLOCK_ROWS, block.batch, *pixels, block.index, block.count)
            copy_transposed(buffer + k, BLOCK_STRIDE, read, pairs, block.count)

    def regions(self, block: Block) -> list[Region]:
        return []

    def _copy(
        self,
        out: Pointer,
        stride: int,
        group: Value,
        pixel: Value,
        pixels: Value,
        start: Value,
        count: Value,
    ) -> None:
        """Copy part of the matrix. Each run may spill up to a vector into what is written next."""
        down, across = self.down, self.across
        is_words = self.paired and not self.depth_major
        image = (
            self.image.view("float32") if is_words else self.image
        ) + group * self.group_channels
        run, runs_across = self.taps_in_run * self.group_channels, across.taps // self.taps_in_run
        first_run, ahead = start // run, _PIXELS_AHEAD * across.stride * self.channels
        first_y, first_x = first_run // runs_across, first_run % runs_across
        for row, n, y, x in positions(down, across, pixel, pixels):
            tap_y, tap_x = Variable(first_y), Variable(first_x)
            for at in loop(first_run * run - start, count, run):
                image_y = down.first_tap(y) + tap_y * down.dilation
                image_x = across.first_tap(x) + tap_x * across.dilation
                source = image + ((n * down.size + image_y) * across.size + image_x) * self.channels
                # The part of the run that lies inside the image.
                is_inside = (image_y >= 0) & (image_y < down.size)
                low = -image_x * self.channels
                high = where(is_inside, (across.size - image_x) * self.channels, low)
                wanted = maximum(-at, 0), minimum(run, count - at)
                _copy_run(out + row * stride + at, source, *wanted, low, high, ahead)
                count_on((tap_x, runs_across), (tap_y, None))


def _copy_run(
    out: Pointer, source: Pointer, start: Value, stop: Value, low: Value, high: Value, ahead: Value
) -> None:
    """Copy from `start` to `stop`, with zeros for what is outside `low` to `high`."""
    is_whole = (low <= start) & (stop <= high)
    with when(is_whole):
        for at, tail in vectors(stop - start):
            (source + (start + at + ahead)).prefetch()
            (out + (start + at)).store((source + (start + at)).load(tail))
    with when(~is_whole):
        for at in loop(start, stop, lanes()):
            exists = (iota() >= low - at) & (iota() < minimum(high, stop) - at)
            (out + at).store((source + at).load(exists))


def convolve(x: Array, weight: Weight, sliding: Sliding, out: Output) -> Array:
    """Convolve an NHWC image, summing in float32."""
    weight.require(x, sliding, out.stride)
    out.require(len(x) * sliding.positions)
    outputs, channels = weight.group_shape(sliding.groups)
    paired = can_pair(channels, x, weight.stored)
    patches = Patches.of(x, sliding, depth_major=False, paired=paired)
    filters, depth = Filters.of(weight, sliding.groups, paired=paired), sliding.taps * channels
    grid = Grid(sliding.groups, len(x) * sliding.positions, outputs, depth >> paired, 0, outputs)
    images = sliding.true_images(x)
    # Without images, not even the filters are packed.
    groups = sliding.groups * (images > 0)
    true = grid._replace(batch=groups, rows=images * sliding.positions)
    return launch_matmul(patches, filters, out, grid, true, paired=paired, transposed=False)


def weight_gradient(grad: Array, x: Array, sliding: Sliding) -> Array:
    """The gradient of `convolve`'s weight, in float32 and in OIHW."""
    sliding.require(x)
    outputs, channels = grad.shape[-1], x.shape[-1] // sliding.groups
    own, length, pixels = (
        outputs // sliding.groups,
        sliding.taps * channels,
        len(x) * sliding.positions,
    )
    require_equal((grad.size, pixels * own * sliding.groups))
    # Under padding, no pair may reach from a true image into the next.
    paired = can_pair(pixels if sliding.images is None else sliding.positions, x, grad)
    patches = Patches.of(x, sliding, depth_major=True, paired=paired)
    by_pixel = Dense(grad, outputs, own, depth_major=True, paired=paired)
    shape = outputs, sliding.down.taps, sliding.across.taps, channels
    out, grid = (
        Output(Result(shape, np.float32), length),
        Grid(sliding.groups, length, own, pixels >> paired, own, 0),
    )
    true = grid._replace(depth=sliding.true_images(x) * sliding.positions // (1 + paired))
    by_tap = launch_matmul(patches, by_pixel, out, grid, true, paired=paired, transposed=True)
    return by_tap.transpose(0, 3, 1, 2)
