"""A convolution's weight, read as torch stores it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    count_on,
    lanes,
    local,
    loop,
    minimum,
    transpose,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Size, require_equal
from dynamo_xla.kernels.operands import Block
from dynamo_xla.kernels.sliding import Sliding


class Weight(NamedTuple):
    #: [output, channel, *tap], or else [channel, output, *tap] as a transposed convolution has it.
    stored: Array
    is_transposed: bool = False
    #: The stored taps that the window has, in its order, as flat positions. None means all.
    chosen: Sequence[int] | None = None

    @property
    def stored_taps(self) -> int:
        return math.prod(self.stored.shape[2:])

    @property
    def taps(self) -> np.ndarray:
        return np.array(range(self.stored_taps) if self.chosen is None else self.chosen, np.int32)

    def group_shape(self, groups: int) -> tuple[int, int]:
        """The outputs and the input channels of one group."""
        first, second = len(self.stored) // groups, self.stored.shape[1]
        return (second, first) if self.is_transposed else (first, second)

    def require(self, x: Array, sliding: Sliding, outputs: int) -> None:
        sliding.require(x)
        own = [size * sliding.groups for size in self.group_shape(sliding.groups)]
        require_equal((own, [outputs, x.shape[-1]]), (len({*self.taps}), sliding.taps))


class Filters(NamedTuple):
    """A weight as the packed operand, with a depth of (tap, channel) and the groups as a batch."""

    data: Buffer
    outputs: Size
    channels: Size
    stored_taps: Size
    #: For each stored tap, its number in the window, or -1.
    numbers: Buffer
    is_transposed: bool
    paired: bool

    @classmethod
    def of(cls, weight: Weight, groups: int, *, paired: bool) -> "Filters":
        numbers = np.full(weight.stored_taps, -1, np.int32)
        numbers[weight.taps] = range(len(weight.taps))
        shape = *weight.group_shape(groups), weight.stored_taps
        return cls(weight.stored, *shape, numbers, weight.is_transposed, paired)

    def over_outputs(self, group: Any, first: Any, count: Any) -> Iterator[tuple[Value, ...]]:
        """Loop over (channel, stored tap, a vector of the outputs from `first`), in that order."""
        taps, square = self.stored_taps, local(lanes() * lanes())
        corner = self.data + group * self.outputs * self.channels * taps
        # Each output has runs of taps: one for all channels, or one for each.
        runs, length = (self.channels, taps) if self.is_transposed else (1, self.channels * taps)
        channel, tap = Variable(0), Variable(0)
        for run in loop(runs):
            start = corner + (run * self.outputs + first) * length
            rows = [start + minimum(r, count - 1) * length for r in range(lanes())]
            for at in loop(0, length, lanes()):
                tail = tiles.tail_at(at, length)
                for c, vector in enumerate(transpose([(row + at).load(tail) for row in rows])):
                    (square + c * lanes()).store(vector)
                for column in loop(minimum(length - at, lanes())):
                    yield channel.get(), tap.get(), (square + column * lanes()).load()
                    count_on((tap, taps), (channel, None))

    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        # Every block of the depth draws on all of a filter, so the first one packs them all.
        with when(block.k == 0):
            for first in loop(0, block.count, lanes()):
                own = block.batch, block.index + first, block.count - first
                for channel, tap, vector in self.over_outputs(*own):
                    with when((number := self.numbers[tap]) >= 0):
                        self._put(panel + first, number * self.channels + channel, width, vector)

    def _put(self, panel: Pointer, k: Value, width: int, vector: Value) -> None:
        if self.paired:  # a pair's lower half always comes first
            place = panel + (k >> 1) * width
            words = where(k & 1 == 0, vector.bits() >> 16, place.load().bits() | vector.bits())
            place.store(words.as_float())
        else:
            (panel + k * width).store(vector)
