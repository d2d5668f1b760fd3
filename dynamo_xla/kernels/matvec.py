"""A few rows times a weight, as in decoding. Memory bounds it, so the weight is read just once.

Narrow weights are widened in registers.
"""

from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import isa
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    ceil_div,
    dot_pairs,
    fma,
    lane_sum,
    local,
    loop,
    minimum,
    splat,
    target,
    tasks,
    vectors,
)
from dynamo_xla.kernels.launch import launch, require_equal
from dynamo_xla.kernels.matmul import can_pair

MAX_ROWS = 8
_TASK_COLUMNS = 64
#: Reading a weight from memory takes as long as about so many multiply-adds.
_MEMORY_COST = 16


def _matvec(
    x: Pointer,
    weight: Pointer,
    out: Output,
    rows: Value,
    columns: Value,
    depth: Value,
    *,
    height: int,
    paired: bool,
) -> None:
    if paired:
        x, weight = x.view("float32"), weight.view("float32")
    multiply_add = dot_pairs if paired else fma
    span = 4 if 5 * height + 2 <= target().registers else 2
    tile = local(MAX_ROWS * 2 * _TASK_COLUMNS)
    for (task,) in tasks(ceil_div(columns, _TASK_COLUMNS)):
        first = task * _TASK_COLUMNS
        count = minimum(columns - first, _TASK_COLUMNS)
        for column in loop(0, count, span):
            weights = [
                weight + minimum(first + column + c, columns - 1) * depth for c in range(span)
            ]
            for row in loop(0, rows, height):
                xs = [x + minimum(row + r, rows - 1) * depth for r in range(height)]
                sums = [[Variable(splat(0.0)) for _ in xs] for _ in weights]
                for k, tail in vectors(depth):
                    values = [(each + k).load(tail) for each in xs]
                    for start, own in zip(weights, sums, strict=True):
                        (start + (k + span * depth)).prefetch()
                        widened = (start + k).load(tail)
                        for total, value in zip(own, values, strict=True):
                            total.set(multiply_add(value, widened, total))
                for c, own in enumerate(sums):
                    for r, total in enumerate(own):
                        tile[(row + r) * _TASK_COLUMNS + column + c] = lane_sum(total)
        out.write(tile, _TASK_COLUMNS, 0, first, rows, count)


def suits(rows: int) -> bool:
    """With more rows, `matmul` fills enough of its lanes to be quicker."""
    return rows <= min(MAX_ROWS, max(isa.current().lanes // 2, 3))


def matvec(x: Array, weight: Array, dtype: Any, steps: tuple[Step, ...] = ()) -> Array:
    """`x @ weight.T` for at most `MAX_ROWS` rows, summed in float32, and then `steps`."""
    (rows, depth), columns = x.shape, len(weight)
    require_equal((weight.shape, (columns, depth)), (min(rows, MAX_ROWS), rows))
    paired = can_pair(depth, x, weight)
    out = Output.of((rows, columns), dtype, steps)
    return launch(
        *(_matvec, x if paired else x.astype(np.float32), weight, out),
        *(rows, columns, depth >> paired),
        work=weight.size * _MEMORY_COST,
        height=ceil_div(rows, ceil_div(rows, 4)),
        paired=paired,
    )[0]
