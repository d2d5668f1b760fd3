"""The sums of batch, group and instance norm, forward and backward, in one pass over memory."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    ceil_div,
    fma,
    lanes,
    local,
    loop,
    minimum,
    tasks,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.rows import Rows

#: A block of columns is read twice, so it should stay in cache.
_BLOCK_ROWS, _BLOCK_COLUMNS = 128, 256


def _corrected(rough: Value, error: Value, squares: Value) -> tuple[Value, Value]:
    """Deviations from a first mean give both its rounding error and the variance."""
    mean = where(abs(error) < math.inf, rough + error, rough)
    return mean, abs(squares - where(error * error < math.inf, error * error, 0.0))


def of_row(x: Pointer, rows: Rows) -> tuple[Value, Value]:
    count = rows.length.to_float()
    rough = rows.sums(lambda at, tail: [(x + at).load(tail)])[0] / count

    def deviations(at: Value, tail: Tail) -> list[Value]:
        deviation = (x + at).load(tail) - rough
        return [deviation, deviation * deviation]

    error, squares = rows.sums(deviations, 2)
    return _corrected(rough, error / count, squares / count)


def _row_moments(x: Pointer, rows: Rows, means: Pointer, variances: Pointer) -> None:
    for row in rows.in_parallel():
        means[row], variances[row] = of_row(x + row * rows.length, rows)


def _column_moments(
    x: Pointer,
    batch: Value,
    rows: Value,
    columns: Value,
    roughs: Pointer,
    errors: Pointer,
    variances: Pointer,
) -> None:
    blocks = ceil_div(rows, _BLOCK_ROWS)
    sums, deviations, squares = (local(_BLOCK_COLUMNS) for _ in range(3))
    for item, block, across in tasks(batch, blocks, ceil_div(columns, _BLOCK_COLUMNS)):
        first, column = block * _BLOCK_ROWS, across * _BLOCK_COLUMNS
        height, width = (
            minimum(rows - first, _BLOCK_ROWS),
            minimum(columns - column, _BLOCK_COLUMNS),
        )
        corner, count = x + ((item * rows + first) * columns + column), height.to_float()
        for at in loop(0, width, lanes()):
            for each in (sums, deviations, squares):
                (each + at).store(0.0)
        for row in loop(height):
            for at, tail in vectors(width):
                (sums + at).store((sums + at).load() + (corner + row * columns + at).load(tail))
        for at in loop(0, width, lanes()):
            (sums + at).store((sums + at).load() / count)
        for row in loop(height):
            for at, tail in vectors(width):
                deviation = (corner + row * columns + at).load(tail) - (sums + at).load()
                (deviations + at).store((deviations + at).load() + deviation)
                (squares + at).store((squares + at).load() + deviation * deviation)
        for at, tail in vectors(width):
            rough, error = (sums + at).load(), (deviations + at).load() / count
            place = (item * blocks + block) * columns + column + at
            (roughs + place).store(rough, tail)
            (errors + place).store(where(abs(error) < math.inf, error, 0.0), tail)
            (variances + place).store(
                _corrected(rough, error, (squares + at).load() / count)[1], tail
            )


def _row_gradient_sums(
    grad: Pointer, x: Pointer, means: Pointer, rows: Rows, totals: Pointer, dots: Pointer
) -> None:
    def terms(start: Value, mean: Value, at: Value, tail: Tail) -> list[Value]:
        own = (grad + start + at).load(tail)
        return [own, own * ((x + start + at).load(tail) - mean)]

    for row in rows.in_parallel():
        own_terms = functools.partial(terms, row * rows.length, means[row])
        totals[row], dots[row] = rows.sums(own_terms, 2)


def _column_gradient_sums(
    grad: Pointer,
    x: Pointer,
    means: Pointer,
    batch: Value,
    rows: Value,
    columns: Value,
    totals: Pointer,
    dots: Pointer,
) -> None:
    blocks = ceil_div(rows, _BLOCK_ROWS)
    for item, block in tasks(batch, blocks):
        own_totals, own_dots = (y + (item * blocks + block) * columns for y in (totals, dots))
        for at, tail in vectors(columns):
            (own_totals + at).store(0.0, tail)
            (own_dots + at).store(0.0, tail)
        for row in loop(block * _BLOCK_ROWS, minimum((block + 1) * _BLOCK_ROWS, rows)):
            start = (item * rows + row) * columns
            for at, tail in vectors(columns):
                own, mean = (grad + start + at).load(tail), (means + item * columns + at).load(tail)
                centered = (x + start + at).load(tail) - mean
                (own_totals + at).store((own_totals + at).load(tail) + own, tail)
                (own_dots + at).store(fma(own, centered, (own_dots + at).load(tail)), tail)


def gradient_sums(grad: Array, x: Array, means: Array) -> list[Array]:
    """Of `grad`, and of `grad * (x - means)`, over the middle axis of [batch, row, column]."""
    batch, length, columns = x.shape
    require_equal((grad.shape, x.shape), (means.shape, (batch, columns)))
    if columns == 1:
        rows, result = Rows.of(x, length), Result(means.shape)
        return launch(_row_gradient_sums, grad, x, means, rows, result, result, work=rows.work)
    result, work = Result((batch, ceil_div(length, _BLOCK_ROWS), columns)), 16 * x.size
    parts = launch(_column_gradient_sums, grad, x, means, *x.shape, result, result, work=work)
    return [part.sum(1) for part in parts]


def row_moments(x: Array, length: int) -> list[Array]:
    """Of each `length` elements."""
    rows = Rows.of(x, length)
    return launch(_row_moments, x, rows, Result([rows.total]), Result([rows.total]), work=rows.work)


def column_moments(x: Array) -> list[Array]:
    """Over the middle axis of [batch, row, column]."""
    batch, rows, columns = x.shape
    heights = np.diff([*range(0, rows, _BLOCK_ROWS), rows])
    result = Result((batch, len(heights), columns))
    parts = launch(_column_moments, x, *x.shape, result, result, result, work=16 * x.size)
    # In float64, or a small variance would be lost in the rounding of large means.
    roughs, errors, variances = (part.astype(np.float64) for part in parts)
    means, shares = roughs + errors, (heights / rows)[:, None]
    mean = (means * shares).sum(1)
    variance = ((variances + jnp.square(means - mean[:, None])) * shares).sum(1)
    return [mean.astype(np.float32), variance.astype(np.float32)]
