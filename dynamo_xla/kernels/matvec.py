"""A few rows times a weight, as in decoding. Memory bounds it, so the weight is read just once.

Narrow weights are widened in registers.
"""

from collections.abc import Iterator, Sequence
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
    where,
)
from dynamo_xla.kernels.launch import launch, require_equal
from dynamo_xla.kernels.matmul import can_pair
from dynamo_xla.kernels.operands import Scaling

MAX_ROWS = 8
_TASK_COLUMNS = 64
#: Reading a weight from memory takes as long as about so many multiply-adds.
_MEMORY_COST = 16


def _matvec(
    x: Pointer,
    weight: Pointer,
    scaling: Scaling | None,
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
            numbers = [minimum(first + column + c, columns - 1) for c in range(span)]
            weights = [weight + number * depth for number in numbers]
            for row in loop(0, rows, height):
                xs = [x + minimum(row + r, rows - 1) * depth for r in range(height)]
                sums = [[Variable(splat(0.0)) for _ in xs] for _ in weights]
                for k, tail, factors in _along_depth(depth, scaling, numbers):
                    values = [(each + k).load(tail) for each in xs]
                    for c, (start, own) in enumerate(zip(weights, sums, strict=True)):
                        (start + (k + span * depth)).prefetch()
                        widened = (start + k).load(tail)
                        if factors:
                            widened = (widened - factors[c][0]) * factors[c][1]
                            widened = widened if tail is None else where(tail, widened, 0.0)
                        for total, value in zip(own, values, strict=True):
                            total.set(multiply_add(value, widened, total))
                for c, own in enumerate(sums):
                    for r, total in enumerate(own):
                        tile[(row + r) * _TASK_COLUMNS + column + c] = lane_sum(total)
        out.write(tile, _TASK_COLUMNS, 0, first, rows, count)


def _along_depth(depth: Value, scaling: Scaling | None, rows: Sequence[Value]) -> Iterator[Any]:
    """Loop over vectors, as (position, tail, the zero and scale of each of the weight's `rows`)."""
    if scaling is None:
        yield from ((k, tail, []) for k, tail in vectors(depth))
        return
    for group in loop(scaling.groups):
        factors = [scaling.factors(row, group) for row in rows]
        for at, tail in vectors(scaling.group_size):
            yield group * scaling.group_size + at, tail, factors


def suits(rows: int) -> bool:
    """With more rows, `matmul` fills enough of its lanes to be quicker."""
    return rows <= min(MAX_ROWS, max(isa.current().lanes // 2, 3))


def matvec(
    x: Array,
    weight: Array,
    dtype: Any,
    steps: tuple[Step, ...] = (),
    scaling: Scaling | None = None,
) -> Array:
    """`x @ weight.T` for at most `MAX_ROWS` rows, summed in float32, and then `steps`."""
    (rows, depth), columns = x.shape, len(weight)
    require_equal((weight.shape, (columns, depth)), (min(rows, MAX_ROWS), rows))
    if scaling is not None:
        scaling.require(weight)
    paired = can_pair(depth, x, weight)
    out = Output.of((rows, columns), dtype, steps)
    return launch(
        *(_matvec, x if paired else x.astype(np.float32), weight, scaling, out),
        *(rows, columns, depth >> paired),
        work=weight.size * _MEMORY_COST,
        height=ceil_div(rows, ceil_div(rows, 4)),
        paired=paired,
    )[0]
