"""What the kernels share that work on one row at a time, while it is in cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax import Array

from dynamo_xla.kernels.extents import Extent, place_of, within
from dynamo_xla.kernels.language import (
    Tail,
    Value,
    Variable,
    ceil_div,
    lane_sum,
    lanes,
    loop,
    minimum,
    splat,
    tasks,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Result, Size

_TASK_ELEMENTS = 1 << 14
#: Long rows are summed in blocks, which keeps the rounding error small.
_SUM_BLOCK = 512
#: An element of a row takes about as long as so many multiply-adds.
_ELEMENT_COST = 16


class Rows(NamedTuple):
    total: Size
    length: Size
    per_task: Size
    true: Extent

    @classmethod
    def of(
        cls, x: Array | Result, length: int, true: Extent | None = None, max_tasks: int = 1 << 30
    ) -> "Rows":
        count = math.prod(x.shape) // length
        per_task = max(ceil_div(_TASK_ELEMENTS, length), ceil_div(count, max_tasks))
        return cls(count, length, per_task, within(true, count))

    @property
    def task_count(self) -> Size:
        return ceil_div(self.total, self.per_task)

    @property
    def work(self) -> int:
        return self.total * self.length * _ELEMENT_COST

    def of_task(self, task: Value) -> Iterator[Value]:
        for row in loop(task * self.per_task, minimum((task + 1) * self.per_task, self.true.size)):
            yield place_of(self.true.places, row)

    def in_parallel(self) -> Iterator[Value]:
        for (task,) in tasks(self.task_count):
            yield from self.of_task(task)

    def sums(
        self, terms: Callable[[Value, Tail], list[Value]], count: int = 1, *, chains: int = 4
    ) -> list[Value]:
        """Sum each of `count` terms over a row. Several `chains` hide the latency of an add."""
        totals, step = [Variable(splat(0.0)) for _ in range(count)], chains * lanes()
        for start in loop(0, self.length, _SUM_BLOCK):
            parts = [[Variable(splat(0.0)) for _ in totals] for _ in range(chains)]
            size = minimum(self.length - start, _SUM_BLOCK)
            whole = size // step * step if chains > 1 else 0
            for at in loop(start, start + whole, step) if chains > 1 else ():
                for number, own in enumerate(parts):
                    _add(own, terms(at + number * lanes(), None), None)
            for at, tail in vectors(size - whole):
                _add(parts[0], terms(start + whole + at, tail), tail)
            for own in parts:
                _add(totals, own, None)
        return [*map(lane_sum, totals)]


def _add(totals: Sequence[Variable], terms: Sequence[Value], tail: Tail) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.set(total + (term if tail is None else where(tail, term, 0.0)))
