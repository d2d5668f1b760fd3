"""Gathers and scatter-adds. Sums are in float32 and in the order of the indices, as eager's are."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    local,
    loop,
    minimum,
    tasks,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.prefetch import Prefetcher, Region
from dynamo_xla.kernels.rows import Rows

#: So many sums wait on the stack.
MAX_SUMS = 1 << 14
#: Rows that are read by index are prefetched so far ahead.
_ROWS_AHEAD = 6


def _start_sums(sums: Pointer, x: Pointer | None, start: Value, count: Value) -> None:
    for at, tail in vectors(count):
        (sums + at).store(0.0 if x is None else (x + start + at).load(tail))


def _store_sums(sums: Pointer, y: Pointer, count: Value) -> None:
    for at, tail in vectors(count):
        (y + at).store((sums + at).load(), tail)


def _sort_by_row(
    indices: Pointer, count: Value, rows: Value, starts: Pointer, order: Pointer
) -> None:
    """A stable counting sort. A row's terms are then in `order`, from its start to the next."""

    def rows_in(numbers: Any) -> Iterator[tuple[Value, Value]]:
        for number in numbers:
            with when((indices[number] >= 0) & (indices[number] < rows)):
                yield number, indices[number]

    for row in loop(rows + 1):
        starts[row] = 0
    for _, row in rows_in(loop(count)):
        starts[row] = starts[row] + 1
    for row in loop(rows):
        starts[row + 1] = starts[row + 1] + starts[row]
    for number, row in rows_in(count - 1 - turn for turn in loop(count)):
        starts[row] = starts[row] - 1
        order[starts[row]] = number


def _index_add(
    x: Pointer | None,
    indices: Pointer,
    source: Pointer,
    count: Value,
    rows: Rows,
    y: Pointer,
    starts: Pointer,
    order: Pointer,
) -> None:
    for _ in tasks(1):  # so that no two threads write to one row
        _sort_by_row(indices, count, rows.total, starts, order)
    sums = local(MAX_SUMS)
    for row in rows.in_parallel():
        for column in loop(0, rows.length, MAX_SUMS):
            start, width = row * rows.length + column, minimum(rows.length - column, MAX_SUMS)
            _start_sums(sums, x, start, width)
            for place in loop(starts[row], starts[row + 1]):
                ahead = minimum(place + _ROWS_AHEAD, starts[rows.total] - 1)
                term, later = (source + order[n] * rows.length + column for n in (place, ahead))
                for at, tail in vectors(width):
                    (later + at).prefetch()
                    (sums + at).store((sums + at).load() + (term + at).load(tail))
            _store_sums(sums, y + start, width)


def _take_rows(x: Pointer, indices: Pointer, rows: Rows, y: Pointer) -> None:
    x, y = x.view("float32"), y.view("float32")  # words, which are copied bit for bit
    for row in rows.in_parallel():
        later = minimum(row + _ROWS_AHEAD, rows.total - 1)
        source, later = (x + indices[n] * rows.length for n in (row, later))
        for at, tail in vectors(rows.length):
            (later + at).prefetch()
            (y + row * rows.length + at).store((source + at).load(tail), tail)


def _in_range(index: Value, size: Value, culprit: Variable) -> Value:
    is_bad = (index < 0) | (index >= size)
    culprit.set(where(is_bad, index, culprit))
    return where(is_bad, 0, index)


def _gather(
    x: Pointer, size: Value, indices: Pointer, rows: Rows, y: Pointer, culprits: Pointer
) -> None:
    x, y = (each.view("int32" if x.dtype == "float32" else "int16") for each in (x, y))
    for row in rows.in_parallel():
        culprit = Variable(0)
        Prefetcher(Region(x + (row + 1) * size, size), 1).step()
        for at in loop(row * rows.length, (row + 1) * rows.length):
            y[at] = x[row * size + _in_range(indices[at], size, culprit)]
        culprits[row] = culprit


def _scatter_add(
    x: Pointer,
    indices: Pointer,
    source: Pointer,
    count: Value,
    rows: Rows,
    y: Pointer,
    culprits: Pointer,
) -> None:
    sums = local(MAX_SUMS)
    for row in rows.in_parallel():
        culprit = Variable(0)
        _start_sums(sums, x, row * rows.length, rows.length)
        for at in loop(row * count, (row + 1) * count):
            place = _in_range(indices[at], rows.length, culprit)
            sums[place] = sums[place] + source[at]
        _store_sums(sums, y + row * rows.length, rows.length)
        culprits[row] = culprit


def index_add(x: Array | None, size: int, indices: Array, source: Array, dtype: Any) -> Array:
    """Add rows to the `size` rows of `x`, or of zeros. An index out of range adds nothing."""
    result = Result((size, source.shape[1]), dtype)
    require_equal(
        (indices.shape, source.shape[:1]), ((result if x is None else x).shape, result.shape)
    )
    rows, lists = (
        Rows.of(result, source.shape[1]),
        [Result([n], np.int64) for n in (size + 1, len(source))],
    )
    work = rows.work + 16 * source.size
    return launch(_index_add, x, indices, source, len(source), rows, result, *lists, work=work)[0]


def take_rows(x: Array, indices: Array) -> Array:
    """`x[indices]`, for a matrix whose rows are whole 32-bit words."""
    words, rest = divmod(x.shape[1] * x.dtype.itemsize, 4)
    require_equal((rest, 0))
    rows, result = (
        Rows.of(Result((indices.size, words)), words),
        Result((*indices.shape, x.shape[1]), x.dtype),
    )
    inside = jnp.clip(indices.ravel().astype(np.int64), 0, len(x) - 1)
    return launch(_take_rows, x, inside, rows, result, work=rows.work)[0]


def gather(x: Array, indices: Array) -> list[Array]:
    """Along the last axis. Also gives an index of each row that is out of range, or else 0."""
    require_equal((indices.shape[:-1], x.shape[:-1]))
    rows = Rows.of(indices, indices.shape[-1])
    results = Result(indices.shape, x.dtype), Result([rows.total], np.int64)
    return launch(_gather, x, x.shape[-1], indices, rows, *results, work=rows.work)


def scatter_add(x: Array, indices: Array, source: Array) -> list[Array]:
    """The adjoint of `gather`, with the same second result."""
    rows, count = Rows.of(x, x.shape[-1]), indices.shape[-1]
    require_equal(
        (indices.shape[:-1], x.shape[:-1]),
        (source.shape, indices.shape),
        (rows.length, min(rows.length, MAX_SUMS)),
    )
    results = Result(x.shape, x.dtype), Result([rows.total], np.int64)
    work = rows.work + 16 * source.size
    return launch(_scatter_add, x, indices, source, count, rows, *results, work=work)
