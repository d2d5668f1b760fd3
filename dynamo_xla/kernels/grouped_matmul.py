"""Matmuls over groups of rows whose sizes are known only at run time, for mixtures of experts.

`ends` holds where each group ends. It is data, so it is clamped before any address comes of it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.kernels import isa, tiles
from dynamo_xla.kernels.epilogue import Output
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    ceil_div,
    likely_next_task,
    loop,
    minimum,
    tasks,
    vectors,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.matmul import (
    TASK_COLUMNS,
    Grid,
    Matrix,
    Panels,
    can_pair,
    multiply_block,
    padded_depth,
)
from dynamo_xla.kernels.operands import BLOCK_ROWS, Block, Dense


def _bounds(ends: Array, rows: int) -> Array:
    return jnp.pad(lax.cummax(jnp.clip(ends.astype(np.int64), 0, rows)), (1, 0))


def _grouped_matmul(
    weights: Dense,
    x: Dense,
    bounds: Pointer,
    out: Output,
    scratch: Pointer,
    grid: Grid,
    *,
    count: int,
    paired: bool,
) -> None:
    panels = Panels(scratch, count, padded_depth(grid.depth))
    width = panels.width

    def own_panels(group: Value) -> Panels:
        return panels.starting_at(bounds[group] // width + group)

    for (group,) in tasks(grid.batch):
        first, rows = bounds[group], bounds[group + 1] - bounds[group]
        for p in loop(ceil_div(rows, width)):
            block = Block(0, first + p * width, minimum(rows - p * width, width), 0, grid.depth)
            x.pack(block, own_panels(group).at(p, 0), width)

    def weights_of(group: Value, down: Value) -> Block:
        column = down * BLOCK_ROWS
        return Block(group, column, minimum(grid.rows - column, BLOCK_ROWS), 0, grid.depth)

    blocks = grid.batch, ceil_div(grid.rows, BLOCK_ROWS)
    for group, down in tasks(*blocks):
        first, rows = bounds[group], bounds[group + 1] - bounds[group]
        block, after = weights_of(group, down), weights_of(*likely_next_task(*blocks))
        for p in loop(0, ceil_div(rows, width), TASK_COLUMNS // width):
            own, part = (
                own_panels(group).starting_at(p),
                minimum(rows - p * width, TASK_COLUMNS // width * width),
            )
            corner = first + p * width, block.index
            multiply_block(
                *(weights, block, own, part, out, corner),
                paired=paired,
                transposed=True,
                next_rows=after,
            )
    for _ in tasks(1):  # rows past the last group
        end = bounds[grid.batch]
        for at, tail in vectors((grid.columns - end) * grid.rows):
            (out.data + (end * grid.rows + at)).store(0.0, tail)


def grouped_matmul(x: Array, weights: Matrix, ends: Array, dtype: Any) -> Array:
    """`x[group] @ weights[group]`, for each group of rows."""
    (rows, depth), (groups, _, columns) = x.shape, weights.shape
    require_equal((weights.shape, (len(ends), depth, columns)))
    paired = can_pair(depth, x, weights.stored)
    count = tiles.panel_vectors(ceil_div(rows, groups), isa.current(), paired=paired)
    count = (
        min(count, 2) if rows < 128 * groups else count
    )  # sizes vary, and wide panels waste more
    width, grid = count * isa.current().lanes, Grid(groups, columns, rows, depth >> paired, 0, 0)
    return launch(
        _grouped_matmul,
        weights.operand(is_left=False, paired=paired),
        Matrix(x).operand(is_left=True, paired=paired),
        _bounds(ends, rows),
        Output.of((rows, columns), dtype),
        Result([(rows // width + groups + 1) * width * padded_depth(grid.depth)]),
        grid,
        work=max(rows, width) * columns * depth,
        count=count,
        paired=paired,
    )[0]


def _grouped_outer_matmul(
    left: Dense,
    right: Dense,
    bounds: Pointer,
    out: Output,
    scratch: Pointer,
    grid: Grid,
    *,
    count: int,
) -> None:
    panels = Panels(scratch, count, grid.depth)
    width, task_panels = panels.width, TASK_COLUMNS // panels.width
    panel_count = ceil_div(grid.columns, width)
    for (p,) in tasks(panel_count):
        block = Block(0, p * width, minimum(grid.columns - p * width, width), 0, grid.depth)
        right.pack(block, panels.at(p, 0), width)
    blocks = ceil_div(panel_count, task_panels), ceil_div(grid.rows, BLOCK_ROWS)
    for group, across, down in tasks(grid.batch, *blocks):
        first, p, row = bounds[group], across * task_panels, down * BLOCK_ROWS
        block = Block(
            0, row, minimum(grid.rows - row, BLOCK_ROWS), first, bounds[group + 1] - first
        )
        own, columns = (
            panels._replace(data=panels.at(p, first)),
            minimum(grid.columns - p * width, task_panels * width),
        )
        corner = group * grid.rows + row, p * width
        multiply_block(left, block, own, columns, out, corner, paired=False, transposed=False)


def grouped_outer_matmul(left: Array, right: Array, ends: Array, dtype: Any) -> Array:
    """`left[group].T @ right[group]`, for each group of rows."""
    (depth, rows), columns = left.shape, right.shape[1]
    require_equal((len(right), depth))
    count = tiles.panel_vectors(columns, isa.current())
    width = count * isa.current().lanes
    return launch(
        _grouped_outer_matmul,
        *(Dense(x, x.shape[1], 0, depth_major=True, paired=False) for x in (left, right)),
        _bounds(ends, depth),
        Output.of((len(ends), rows, columns), dtype),
        Result([ceil_div(columns, width) * width * depth]),
        Grid(len(ends), rows, columns, depth, 0, 0),
        work=rows * columns * (depth + 8 * len(ends)),
        count=count,
    )[0]
