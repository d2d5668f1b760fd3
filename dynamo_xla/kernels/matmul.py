"""Matmul on live operands, in either layout.

The smaller operand is packed into panels. The larger, usually the weight, is streamed past them
from where it lies, so nothing is kept between calls and nothing can go stale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dynamo_xla.kernels import isa, tiles
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    ceil_div,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    tasks,
)
from dynamo_xla.kernels.launch import Result, Size, launch, require_equal
from dynamo_xla.kernels.operands import (
    BLOCK_DEPTH,
    BLOCK_ROWS,
    BLOCK_STRIDE,
    Block,
    Dense,
    Packed,
    Streamed,
)

#: The most columns of one task, whose sums it keeps on the stack.
TASK_COLUMNS = 512
#: Enough tasks that threads end at about the same time, and multiply-adds to be worth one.
_MANY_TASKS, _TASK_WORK = 32, 1 << 20
#: In multiply-adds: packing an element, and transposing a result.
_PACKING_COST, _TRANSPOSING_COST = 24, 12


class Matrix(NamedTuple):
    """A matrix, or a batch of them, as it is stored."""

    stored: Array
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.stored.shape
        return (*batch, columns, rows) if self.is_transposed else (*batch, rows, columns)

    def operand(self, *, is_left: bool, paired: bool) -> Dense:
        rows, columns = self.stored.shape[-2:]
        return Dense(self.stored, columns, rows * columns, self.is_transposed == is_left, paired)


class Grid(NamedTuple):
    """The sizes of a batch of matmuls. Rows are the streamed index, and columns the packed one."""

    batch: Size
    rows: Size
    columns: Size
    depth: Size
    #: Where each result of the batch starts in the output, from the one before.
    row_step: Size
    column_step: Size


class Tiling(NamedTuple):
    task_rows: Size
    task_panels: Size


class Panels(NamedTuple):
    """The packed operand."""

    data: Pointer
    #: The width of a panel in vectors, and its depth in memory.
    vectors: int
    depth: Any

    @property
    def width(self) -> int:
        return self.vectors * lanes()

    def at(self, number: Any, k: Any) -> Pointer:
        return self.data + (number * self.depth + k) * self.width

    def starting_at(self, number: Any) -> "Panels":
        return self._replace(data=self.at(number, 0))


def padded_depth(depth: Any) -> Any:
    """A transposing copy writes whole squares."""
    return ceil_div(depth, tiles.LINE) * tiles.LINE


def multiply_block(
    streamed: Streamed,
    rows: Block,
    panels: Panels,
    columns: Any,
    out: Output,
    corner: Sequence[Any],
    *,
    paired: bool,
    transposed: bool,
) -> None:
    """One task: a block of rows, at its whole depth, times the first `columns` of the panels.

    The results go to `corner`, a row and a column of `out`. With `transposed` they are turned.
    """
    width, count = panels.width, ceil_div(columns, panels.width)
    sums, buffer = local(BLOCK_ROWS * TASK_COLUMNS), local(BLOCK_ROWS * BLOCK_STRIDE)
    for k in loop(0, maximum(rows.depth, 1), BLOCK_DEPTH):  # once even for none, to give zeros
        depth = minimum(rows.depth - k, BLOCK_DEPTH)
        scalars = streamed.scalars(rows._replace(k=rows.k + k, depth=depth), buffer)
        for p in loop(count):
            tiles.matmul_tiles(
                *(sums + p * BLOCK_ROWS * width, scalars, panels.at(p, k)),
                *(rows.count, depth, panels.vectors),
                accumulate=k > 0,
                paired=paired,
                prefetch=not scalars.is_padded,
            )
    row, column = corner
    for p in loop(count):
        tile, own = sums + p * BLOCK_ROWS * width, minimum(columns - p * width, width)
        if transposed:
            tiles.copy_transposed(buffer, BLOCK_ROWS, tiles.reader(tile, width), rows.count, width)
            out.write(buffer, BLOCK_ROWS, row + p * width, column, own, rows.count)
        else:
            out.write(tile, width, row, column + p * width, rows.count, own)


def _matmul(
    streamed: Streamed,
    packed: Packed,
    out: Output,
    scratch: Pointer,
    grid: Grid,
    tiling: Tiling,
    *,
    vectors: int,
    paired: bool,
    transposed: bool,
) -> None:
    panels = Panels(scratch, vectors, padded_depth(grid.depth))
    width, count = panels.width, ceil_div(grid.columns, panels.width)
    for batch, p, part in tasks(grid.batch, count, ceil_div(grid.depth, BLOCK_DEPTH)):
        column, k = p * width, part * BLOCK_DEPTH
        columns, depth = minimum(grid.columns - column, width), minimum(grid.depth - k, BLOCK_DEPTH)
        packed.pack(Block(batch, column, columns, k, depth), panels.at(batch * count + p, k), width)
    blocks = ceil_div(count, tiling.task_panels), ceil_div(grid.rows, tiling.task_rows)
    for batch, across, down in tasks(grid.batch, *blocks):
        p, row = across * tiling.task_panels, down * tiling.task_rows
        rows = Block(batch, row, minimum(grid.rows - row, tiling.task_rows), 0, grid.depth)
        columns = minimum(grid.columns - p * width, tiling.task_panels * width)
        down_by, across_by = (p * width, row) if transposed else (row, p * width)
        corner = batch * grid.row_step + down_by, batch * grid.column_step + across_by
        own = panels.starting_at(batch * count + p)
        multiply_block(
            streamed, rows, own, columns, out, corner, paired=paired, transposed=transposed
        )


def _tiling(grid: Grid, width: int) -> Tiling:
    """Tasks as large as leaves enough of them. It changes no result: each sum is one task's."""
    count = ceil_div(grid.columns, width)
    across = ceil_div(count, TASK_COLUMNS // width)
    panels, rows = ceil_div(count, across), BLOCK_ROWS
    while (
        rows > tiles.ROW_MULTIPLE
        and grid.batch * across * ceil_div(grid.rows, rows) < _MANY_TASKS * rows // BLOCK_ROWS
        and rows * panels * width * grid.depth > _TASK_WORK
    ):
        rows //= 2
    return Tiling(rows, panels)


def launch_matmul(
    streamed: Any, packed: Any, out: Output, grid: Grid, *, paired: bool, transposed: bool
) -> Array:
    """Multiply any two operands. `out.data` is a `Result`."""
    vectors = tiles.panel_vectors(grid.columns, isa.current())
    width = vectors * isa.current().lanes
    scratch = Result(
        [grid.batch * ceil_div(grid.columns, width) * width * padded_depth(grid.depth)]
    )
    return launch(
        *(_matmul, streamed, packed, out, scratch, grid, _tiling(grid, width)),
        work=grid.batch * grid.rows * max(grid.columns, width) * grid.depth,
        vectors=vectors,
        paired=paired,
        transposed=transposed,
    )[0]


def can_pair(depth: int, *arrays: Array) -> bool:
    """Whether the processor's bfloat16 dot products can do the multiplying."""
    is_bfloat16 = all(x.dtype == jnp.bfloat16 for x in arrays)
    return is_bfloat16 and depth % 2 == 0 and isa.current().has_bfloat16_dot


def packs_left(rows: int, columns: int, depth: int) -> bool:
    """Whether it is quicker to pack the left operand, and to transpose the results."""

    def cost(streamed: int, packed: int) -> float:
        lanes = tiles.panel_cost(packed, tiles.panel_vectors(packed, isa.current()), isa.current())
        return depth * lanes * (ceil_div(streamed, 8) * 8 + _PACKING_COST)

    return cost(columns, rows) + _TRANSPOSING_COST * rows * columns < cost(rows, columns)


def matmul(x: Matrix, y: Matrix, dtype: Any, steps: tuple[Step, ...] = ()) -> Array:
    """`x @ y`, summed in float32, and then `steps`. Both have two dimensions, or both three."""
    (*batch, rows, depth), columns = x.shape, y.shape[-1]
    require_equal((y.shape, (*batch, depth, columns)))
    paired = can_pair(depth, x.stored, y.stored)
    left, right = x.operand(is_left=True, paired=paired), y.operand(is_left=False, paired=paired)
    out = Output.of((*batch, rows, columns), dtype, steps)
    grid = Grid(batch[0] if batch else 1, rows, columns, depth >> paired, rows, 0)
    if packs_left(rows, columns, grid.depth):
        grid = grid._replace(rows=columns, columns=rows)
        return launch_matmul(right, left, out, grid, paired=paired, transposed=True)
    return launch_matmul(left, right, out, grid, paired=paired, transposed=False)
