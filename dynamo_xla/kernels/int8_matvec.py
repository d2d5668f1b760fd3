"""Rows of int8 times an int8 weight, exactly, in dot products of bytes."""

import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    ceil_div,
    dot_quads,
    lane_sum,
    loop,
    minimum,
    splat,
    target,
    tasks,
    vectors,
    when,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal

_TASK_COLUMNS = 64
#: Reading a weight from memory takes as long as about so many multiply-adds.
_MEMORY_COST = 4
#: Flipping these adds 128 to each byte, as the dot product takes one operand unsigned.
_SIGN_BITS = np.array(0x80808080, np.uint32).view(np.int32).item()


def _int8_matvec(
    x: Pointer,
    weight: Pointer,
    excess: Pointer,
    out: Pointer,
    sizes: tuple[Value, Value, Value],
    *,
    height: int,
) -> None:
    (rows, columns, quads), span = sizes, 4 if 5 * height + 4 <= target().registers else 2
    x, weight = x.view("int32"), weight.view("int32")
    for (task,) in tasks(ceil_div(columns, _TASK_COLUMNS)):
        first = task * _TASK_COLUMNS
        for column in loop(first, minimum(first + _TASK_COLUMNS, columns), span):
            weights = [weight + minimum(column + c, columns - 1) * quads for c in range(span)]
            for row in loop(0, rows, height):
                xs = [x + minimum(row + r, rows - 1) * quads for r in range(height)]
                sums = [[Variable(splat(0.0).bits()) for _ in xs] for _ in weights]
                for k, tail in vectors(quads):
                    values = [(each + k).load_bits(tail) for each in xs]
                    for start, own in zip(weights, sums, strict=True):
                        (start + (k + span * quads)).prefetch()
                        unsigned = (start + k).load_bits(tail) ^ _SIGN_BITS
                        for total, value in zip(own, values, strict=True):
                            total.set(dot_quads([(unsigned, value)], total.get(), 8))
                for c, r in np.ndindex(span, height):
                    with when((row + r < rows) & (column + c < columns)):
                        place = (row + r) * columns + column + c
                        out[place] = lane_sum(sums[c][r]) - excess[row + r]


def int8_matvec(x: Array, weight: Array) -> Array:
    """`x @ weight.T` in int32. The depth is a multiple of four."""
    (rows, depth), columns = x.shape, len(weight)
    require_equal((weight.shape, (columns, depth)), (depth % 4, 0))
    return launch(
        *(_int8_matvec, x, weight, x.sum(1, np.int32) * 128, Result((rows, columns), np.int32)),
        (rows, columns, depth // 4),
        work=weight.size * max(_MEMORY_COST, rows // 4),
        height=ceil_div(rows, ceil_div(rows, 4)),
    )[0]
