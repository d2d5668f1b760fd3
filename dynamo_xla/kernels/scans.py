"""Cumulative sums and extremes along the last axis, in eager's order."""

import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    any_lane,
    lanes,
    loop,
    minimum,
    splat,
    when,
    where,
)
from dynamo_xla.kernels.launch import Result, launch
from dynamo_xla.kernels.rows import Rows
from dynamo_xla.kernels.tiles import tail_at


def _cumsum(x: Pointer, y: Pointer, rows: Rows) -> None:
    for row in rows.in_parallel():
        total = Variable(0.0)
        total = Variable(total.to_double()) if x.dtype == "float32" else total  # as eager does
        for at in loop(row * rows.length, (row + 1) * rows.length):
            total.set(total + x[at])
            y[at] = total.to_float()


def _cumulative_extreme(
    x: Pointer, y: Pointer, indices: Pointer, rows: Rows, *, largest: bool
) -> None:
    def wins(value: Value, best: Value) -> Value:
        return (value != value) | (value >= best if largest else value <= best)

    for row in rows.in_parallel():
        start = row * rows.length
        best, index = Variable(x[start]), Variable(0)
        for first in loop(0, rows.length, lanes()):
            stop, tail = minimum(first + lanes(), rows.length), tail_at(first, rows.length)
            # Each step waits for the one before, so skip them where the extreme stays.
            changes = any_lane(wins((x + start + first).load(tail), best) & tail)
            with when(changes):
                for at in loop(first, stop):
                    is_new = wins(x[start + at], best)
                    best.set(where(is_new, x[start + at], best))
                    index.set(where(is_new, at, index))
                    y[start + at], indices[start + at] = best, index
            with when(~changes):
                (y + start + first).store(splat(best), tail)
                for at in loop(first, stop):
                    indices[start + at] = index


def cumsum(x: Array) -> Array:
    rows = Rows.of(x, x.shape[-1])
    return launch(_cumsum, x, Result(x.shape, x.dtype), rows, work=rows.work)[0]


def cumulative_extreme(x: Array, *, largest: bool) -> list[Array]:
    """The values and the indices of `cummax` or `cummin`."""
    rows, results = Rows.of(x, x.shape[-1]), (Result(x.shape, x.dtype), Result(x.shape, np.int64))
    return launch(_cumulative_extreme, x, *results, rows, work=rows.work, largest=largest)
