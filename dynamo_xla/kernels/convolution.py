"""Convolution of NHWC images as an implicit matmul: im2col is made a block at a time, in cache."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    iota,
    lanes,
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
from dynamo_xla.kernels.tiles import Strided


class Axis(NamedTuple):
    """How a window moves along one axis of an image."""

    size: Size
    taps: Size
    stride: Size
    padding: Size
    dilation: Size
    #: The size of the result.
    positions: Size

    def first_tap(self, position: Any) -> Any:
        return position * self.stride - self.padding


class Patches(NamedTuple):
    """An image's im2col matrix, [pixel, (tap, channel)], with the groups as its batch.

    A row is made of *runs* that are contiguous in the image: the channels of one tap, or those of
    a whole row of taps if nothing lies between them. Channels count 32-bit words if `paired`.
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
    def of(
        cls, x: Array, down: Axis, across: Axis, groups: int, *, depth_major: bool, paired: bool
    ) -> "Patches":
        channels = x.shape[-1] >> paired
        taps_in_run = across.taps if groups == across.dilation == 1 else 1
        return cls(x, down, across, channels, channels // groups, taps_in_run, depth_major, paired)

    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        index, depth = (block.index, block.count), (block.k, block.depth)
        if self.depth_major:
            self._copy(buffer, BLOCK_ROWS, block.batch, *depth, *index)
            return Strided(buffer, 1, BLOCK_ROWS, is_padded=True)
        self._copy(buffer, BLOCK_STRIDE, block.batch, *index, *depth)
        return Strided(buffer, BLOCK_STRIDE, is_padded=True)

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
        image = (
            self.image.view("float32") if self.paired else self.image
        ) + group * self.group_channels
        run, runs_across = self.taps_in_run * self.group_channels, across.taps // self.taps_in_run
        first_run = start // run
        first_y, first_x = first_run // runs_across, first_run % runs_across
        line = pixel // across.positions
        n, y, x = map(
            Variable, (line // down.positions, line % down.positions, pixel % across.positions)
        )
        for row in loop(pixels):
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
                _copy_run(out + row * stride + at, source, *wanted, low, high)
                _count_on((tap_x, runs_across), (tap_y, None))
            _count_on((x, across.positions), (y, down.positions), (n, None))


def _copy_run(
    out: Pointer, source: Pointer, start: Value, stop: Value, low: Value, high: Value
) -> None:
    """Copy from `start` to `stop`, with zeros for what is outside `low` to `high`."""
    is_whole = (low <= start) & (stop <= high)
    with when(is_whole):
        for at, tail in vectors(stop - start):
            (out + (start + at)).store((source + (start + at)).load(tail))
    with when(~is_whole):
        for at in loop(start, stop, lanes()):
            exists = (iota() >= low - at) & (iota() < minimum(high, stop) - at)
            (out + at).store((source + at).load(exists))


def _count_on(*digits: tuple[Variable, Any]) -> None:
    """Add one to a number whose digits come lowest first, each with its base."""
    carry: Any = 1
    for digit, base in digits:
        digit.set(digit + carry)
        if base is not None:
            carry = where(digit == base, 1, 0)
            digit.set(digit - carry * base)


class Filters(NamedTuple):
    """A weight as torch stores it, [output, channel, tap], for a depth of (tap, channel)."""

    data: Buffer
    outputs: Size
    channels: Size
    taps: Size
    paired: bool

    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        # Every block of the depth draws on all of a filter, so the first one packs them all.
        with when(block.k == 0):
            length = self.channels * self.taps
            corner = self.data + (block.batch * self.outputs + block.index) * length
            for first in loop(0, block.count, lanes()):
                channel, tap = Variable(0), Variable(0)
                read, rows = (
                    tiles.reader(corner + first * length, length),
                    minimum(block.count - first, lanes()),
                )
                for k, _, vector in tiles.transposed_vectors(read, rows, length):
                    with when(k < length):
                        self._put(panel + first, tap * self.channels + channel, width, vector)
                    _count_on((tap, self.taps), (channel, None))

    def _put(self, panel: Pointer, k: Value, width: int, vector: Value) -> None:
        if self.paired:  # a pair's lower half always comes first
            place = panel + (k >> 1) * width
            words = where(k & 1 == 0, vector.bits() >> 16, place.load().bits() | vector.bits())
            place.store(words.as_float())
        else:
            (panel + k * width).store(vector)


def convolve(
    x: Array,
    weight: Array,
    down: Axis,
    across: Axis,
    groups: int,
    dtype: Any,
    steps: tuple[Step, ...] = (),
) -> Array:
    """Convolve an NHWC image with an OIHW weight, summing in float32, and then `steps`."""
    (outputs, channels), taps = weight.shape[:2], down.taps * across.taps
    paired, shape = (
        can_pair(channels, x, weight),
        (len(x), down.positions, across.positions, outputs),
    )
    require_equal((x.shape[-1], groups * channels), (outputs % groups, 0))
    patches = Patches.of(x, down, across, groups, depth_major=False, paired=paired)
    filters = Filters(weight, outputs // groups, channels, taps, paired)
    pixels = len(x) * down.positions * across.positions
    grid = Grid(groups, pixels, outputs // groups, taps * channels >> paired, 0, outputs // groups)
    out = Output.of(shape, dtype, steps)
    return launch_matmul(patches, filters, out, grid, paired=paired, transposed=False)


def weight_gradient(grad: Array, x: Array, down: Axis, across: Axis, groups: int) -> Array:
    """The gradient of `convolve`'s weight, in float32 and in OIHW."""
    outputs, channels = grad.shape[-1], x.shape[-1] // groups
    own, length = outputs // groups, down.taps * across.taps * channels
    require_equal((grad.size, len(x) * down.positions * across.positions * own * groups))
    patches = Patches.of(x, down, across, groups, depth_major=True, paired=False)
    by_pixel = Dense(grad, outputs, own, depth_major=True, paired=False)
    out = Output(Result((outputs, down.taps, across.taps, channels), np.float32), length)
    grid = Grid(groups, length, own, grad.size // outputs, own, 0)
    return launch_matmul(patches, by_pixel, out, grid, paired=False, transposed=True).transpose(
        0, 3, 1, 2
    )
