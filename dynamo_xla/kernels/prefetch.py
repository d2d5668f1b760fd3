"""Prefetching what a kernel reads next, spread evenly over what it computes now.

A burst of prefetches stalls as loads would, since a core has few misses in flight at once.
"""

from typing import Any, NamedTuple

from dynamo_xla.kernels.language import Pointer, Variable, ceil_div, loop, maximum, minimum, where

_LINE_BYTES = 64


class Region(NamedTuple):
    """Rows of `length` elements that start `stride` apart. They need not lie inside a buffer."""

    start: Pointer
    length: Any
    rows: Any = 1
    stride: Any = 0


class Prefetcher:
    """Brings a region into the L2 cache in at most `steps` calls of `step`."""

    def __init__(self, region: Region, steps: Any) -> None:
        self._region, self._line = region, _LINE_BYTES // region.start.element_bytes
        self._row, self._column = Variable(0), Variable(0)
        self._left = Variable(region.rows * ceil_div(region.length, self._line))
        self._share = ceil_div(self._left, maximum(steps, 1))

    def step(self) -> None:
        count = minimum(self._left, self._share)
        self._left.set(self._left - count)
        for _ in loop(count, turns=1):
            (self._region.start + (self._row + self._column)).prefetch()
            goes_on = self._column + self._line < self._region.length
            self._column.set(where(goes_on, self._column + self._line, 0))
            self._row.set(self._row + where(goes_on, 0, self._region.stride))
