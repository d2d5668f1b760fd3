"""What the kernels share that work on one row at a time, while it is in cache."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax import Array

from dynamo_xla.kernels.language import (
    Tail,
    Value,
    Variable,
    ceil_div,
    lane_sum,
    loop,
    minimum,
    splat,
    tasks,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Size

_TASK_ELEMENTS = 1 << 14
#: Long rows are summed in blocks, which keeps the rounding error small.
_SUM_BLOCK = 512
#: An element of a row takes about as long as so many multiply-adds.
_ELEMENT_COST = 16


class Rows(NamedTuple):
    total: Size
    length: Size
    per_task: Size

    @classmethod
    def of(cls, x: Array, length: int, max_tasks: int = 1 << 30) -> "Rows":
        count = x.size // length
        return cls(count, length, max(ceil_div(_TASK_ELEMENTS, length), ceil_div(count, max_tasks)))

    @property
    def task_count(self) -> Size:
        return ceil_div(self.total, self.per_task)

    @property
    def work(self) -> int:
        return self.total * self.length * _ELEMENT_COST

    def of_task(self, task: Value) -> Iterator[Value]:
        return loop(task * self.per_task, minimum((task + 1) * self.per_task, self.total))

    def in_parallel(self) -> Iterator[Value]:
        for (task,) in tasks(self.task_count):
            yield from self.of_task(task)

    def sums(self, terms: Callable[[Value, Tail], list[Value]], count: int = 1) -> list[Value]:
        """Sum each of `count` terms over a row."""
        totals = [Variable(splat(0.0)) for _ in range(count)]
        for start in loop(0, self.length, _SUM_BLOCK):
            parts = [Variable(splat(0.0)) for _ in totals]
            for at, tail in vectors(minimum(self.length - start, _SUM_BLOCK)):
                for part, term in zip(parts, terms(start + at, tail), strict=True):
                    part.set(part + (term if tail is None else where(tail, term, 0.0)))
            for total, part in zip(totals, parts, strict=True):
                total.set(total + part)
        return [*map(lane_sum, totals)]
