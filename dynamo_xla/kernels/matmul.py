"""Matmul on live operands, in either layout.

The smaller operand is packed into panels. The larger, usually the weight, is streamed past them
from where it lies, so nothing is kept between calls and nothing can go stale.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dynamo_xla.kernels import isa, tiles
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.extents import Extent, leading, within
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    amx,
    ceil_div,
    lanes,
    likely_next_task,
    local,
    loop,
    maximum,
    minimum,
    target,
    tasks,
    when,
    where,
)
from dynamo_xla.kernels.launch import Result, Size, launch, require_equal
from dynamo_xla.kernels.operands import (
    BLOCK_DEPTH,
    BLOCK_ROWS,
    BLOCK_STRIDE,
    Block,
    Dense,
    Packed,
    Scaling,
    Streamed,
)
from dynamo_xla.kernels.prefetch import Prefetcher, Region

#: The most columns of one task, whose sums it keeps on the stack.
TASK_COLUMNS = 512
#: Enough tasks that threads end at about the same time, and multiply-adds to be worth one.
_MANY_TASKS, _TASK_WORK = 32, 1 << 20
#: AMX outruns the L3 cache, so a task's panels should stay in the L2 cache. In words.
_AMX_PANEL_WORDS = 1 << 18
#: In multiply-adds: packing an element, and transposing a result.
_PACKING_COST, _TRANSPOSING_COST = 24, 12


class Matrix(NamedTuple):
    """A matrix, or a batch of them, as it is stored."""

    stored: Array
    is_transposed: bool = False
    #: Only for the transposed right operand, which is how a linear layer has its weight.
    scaling: Scaling | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.stored.shape
        return (*batch, columns, rows) if self.is_transposed else (*batch, rows, columns)

    def operand(self, *, is_left: bool, paired: bool, places: Array | None = None) -> Dense:
        (rows, columns), depth_major = self.stored.shape[-2:], self.is_transposed == is_left
        if self.scaling is not None:
            require_equal((depth_major, False))
            self.scaling.require(self.stored)
        return Dense(
            self.stored, columns, rows * columns, depth_major, paired, places, self.scaling
        )


class TrueSizes(NamedTuple):
    """Of a padded matmul. Along the depth, the padding of both operands must be zero."""

    batch: Extent | None = None
    rows: Extent | None = None
    columns: Extent | None = None
    depth: Extent | None = None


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


class _Results(NamedTuple):
    """Where one task's sums go: `rows` by `columns` of them, turned if `transposed`."""

    out: Output
    corner: Sequence[Any]
    rows: Any
    columns: Any
    width: int
    transposed: bool

    def columns_of(self, p: Value) -> Value:
        return minimum(self.columns - p * self.width, self.width)

    def write(self, p: Value, sums: Pointer) -> None:
        (row, column), first, own = self.corner, p * self.width, self.columns_of(p)
        if self.transposed:
            turned, read = local(self.width * BLOCK_ROWS), tiles.reader(sums, self.width)
            tiles.copy_transposed(turned, BLOCK_ROWS, read, self.rows, self.width)
            self.out.write(turned, BLOCK_ROWS, row + first, column, own, self.rows)
        else:
            self.out.write(sums, self.width, row, column + first, self.rows, own)


def _block_after(rows: Block, k: Value, next_rows: Block) -> Block:
    """The block from `k` on. Past the depth, the first one of the next rows."""
    goes_on = k < rows.depth
    after = Block(*(where(goes_on, *pair) for pair in zip(rows, next_rows, strict=True)))
    k = where(goes_on, k, 0)
    return after._replace(k=after.k + k, depth=minimum(after.depth - k, BLOCK_DEPTH))


def _fewest_vectors(panels: Panels, columns: Value | None) -> Iterator[int]:
    """Branch on whether a panel's columns leave its last vector empty."""
    if columns is None or panels.vectors == 1:
        yield panels.vectors
        return
    is_narrow = columns <= panels.width - lanes()
    with when(is_narrow):
        yield panels.vectors - 1
    with when(~is_narrow):
        yield panels.vectors


def sum_block(
    streamed: Streamed,
    rows: Block,
    panels: Panels,
    count: Any,
    sums: Pointer,
    buffer: Pointer,
    *,
    paired: bool,
    next_rows: Block | None = None,
    results: _Results | None = None,
) -> None:
    """A block of rows, at its whole depth, times `count` panels. `sums` is [panel, row, column].

    `next_rows` are those that this thread is likely to multiply next. With `results`, each panel's
    sums are written there while they are in the L1 cache, and need not stay in `sums`.
    """
    for_amx, area = tiles.uses_amx(paired, target()), BLOCK_ROWS * panels.width
    stride = area if results is None else where(rows.depth > BLOCK_DEPTH, area, 0)
    with contextlib.ExitStack() as stack:
        registers = stack.enter_context(amx.tiles()) if for_amx else []
        for k in loop(0, maximum(rows.depth, 1), BLOCK_DEPTH):  # once even for none, to give zeros
            depth = minimum(rows.depth - k, BLOCK_DEPTH)
            scalars = streamed.scalars(rows._replace(k=rows.k + k, depth=depth), buffer)
            if for_amx:
                _clear_rest_of_line(scalars, rows.count, depth)
            is_final, steps = (
                k + depth == rows.depth,
                tiles.prefetch_steps(rows.count, depth, panels.vectors),
            )
            after = _block_after(rows, k + depth, next_rows or rows)
            ahead = [Prefetcher(region, count * steps) for region in streamed.regions(after)]
            for p in loop(count):
                is_last, own = p + 1 == count, sums + p * stride
                upcoming = panels.at(where(is_last, 0, p + 1), where(is_last, after.k - rows.k, k))
                given = own, scalars, panels.at(p, k), rows.count, depth
                if for_amx:
                    tiles.amx_matmul(
                        registers, *given, panels.vectors, accumulate=k > 0, upcoming=upcoming
                    )
                else:
                    meanwhile = [*ahead]
                    if panels.width > tiles.LINE:  # else the hardware's prefetcher keeps up
                        meanwhile.append(Prefetcher(Region(upcoming, depth * panels.width), steps))
                    for vectors in _fewest_vectors(panels, results and results.columns_of(p)):
                        tiles.matmul_tiles(
                            *(*given, vectors),
                            accumulate=k > 0,
                            panel_stride=panels.width,
                            out_stride=panels.width,
                            paired=paired,
                            meanwhile=meanwhile,
                        )
                if results:
                    with when(is_final):
                        results.write(p, own)


def _clear_rest_of_line(scalars: tiles.Strided, rows: Any, depth: Any) -> None:
    with when(depth % tiles.LINE != 0):
        for row in loop(rows):
            end = scalars.data + (row * scalars.row_stride + depth)
            end.store(0.0, tiles.tail_at(depth, padded_depth(depth)))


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
    next_rows: Block | None = None,
) -> None:
    """One task: a block of rows times the first `columns` of the panels.

    The results go to `corner`, a row and a column of `out`. With `transposed` they are turned.
    """
    sums, buffer = local(BLOCK_ROWS * TASK_COLUMNS), local(BLOCK_ROWS * BLOCK_STRIDE)
    sum_block(
        *(streamed, rows, panels, ceil_div(columns, panels.width), sums, buffer),
        paired=paired,
        next_rows=next_rows,
        results=_Results(out, corner, rows.count, columns, panels.width, transposed),
    )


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
        if tiles.uses_amx(paired, target()):
            end = panels.at(batch * count + p, k + depth)
            tiles.clear(end, (padded_depth(depth) - depth) * width)
    blocks = ceil_div(count, tiling.task_panels), ceil_div(grid.rows, tiling.task_rows)

    def rows_of(batch: Value, _: Value, down: Value) -> Block:
        row = down * tiling.task_rows
        return Block(batch, row, minimum(grid.rows - row, tiling.task_rows), 0, grid.depth)

    for batch, across, down in tasks(grid.batch, *blocks):
        p, row = across * tiling.task_panels, down * tiling.task_rows
        columns = minimum(grid.columns - p * width, tiling.task_panels * width)
        down_by, across_by = (p * width, row) if transposed else (row, p * width)
        corner = batch * grid.row_step + down_by, batch * grid.column_step + across_by
        own = panels.starting_at(batch * count + p)
        multiply_block(
            *(streamed, rows_of(batch, across, down), own, columns, out, corner),
            paired=paired,
            transposed=transposed,
            next_rows=rows_of(*likely_next_task(grid.batch, *blocks)),
        )


def tiling(
    grid: Grid, width: int, *, paired: bool = False, most_columns: int = TASK_COLUMNS
) -> Tiling:
    """Tasks as large as leaves enough of them. It changes no result: each sum is one task's."""
    heights = [BLOCK_ROWS, BLOCK_ROWS // 2, tiles.ROW_MULTIPLE]
    if tiles.uses_amx(paired, isa.current()):
        heights = [*range(BLOCK_ROWS, 0, -tiles.AMX_ROWS)]
        most_columns = min(max(_AMX_PANEL_WORDS // max(grid.depth, 1), 128), most_columns)
    count = ceil_div(grid.columns, width)
    across = ceil_div(count, most_columns // width)
    panels = ceil_div(count, across)
    for rows in heights:
        are_many = (
            grid.batch * across * ceil_div(grid.rows, rows) * BLOCK_ROWS >= _MANY_TASKS * rows
        )
        if are_many or rows * panels * width * grid.depth <= _TASK_WORK:
            break
    return Tiling(rows, panels)


def launch_matmul(
    streamed: Any,
    packed: Any,
    out: Output,
    grid: Grid,
    true: Grid | None = None,
    *,
    paired: bool,
    transposed: bool,
) -> Array:
    """Multiply any two operands. `out.data` is a `Result`, and `true` the part that is wanted."""
    vectors = tiles.panel_vectors(grid.columns, isa.current(), paired=paired)
    width = vectors * isa.current().lanes
    scratch = Result(
        [grid.batch * ceil_div(grid.columns, width) * width * padded_depth(grid.depth)]
    )
    return launch(
        *(_matmul, streamed, packed, out, scratch, true or grid),
        tiling(grid, width, paired=paired),
        work=grid.batch * grid.rows * max(grid.columns, width) * max(grid.depth, tiles.LINE),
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


def matmul(
    x: Matrix, y: Matrix, dtype: Any, steps: tuple[Step, ...] = (), true: TrueSizes | None = None
) -> Array:
    """`x @ y`, summed in float32, and then `steps`. Both have two dimensions, or both three."""
    (*batch, rows, depth), columns = x.shape, y.shape[-1]
    require_equal((y.shape, (*batch, depth, columns)))
    paired, sizes = can_pair(depth, x.stored, y.stored), (math.prod(batch), rows, columns, depth)
    skippable = _skippable(x, y, true or TrueSizes())
    items, true_rows, true_columns, true_depth = map(within, skippable, sizes)
    places = true_depth.places if x.is_transposed else true_rows.places
    left = x.operand(is_left=True, paired=paired, places=places)
    right = y.operand(is_left=False, paired=paired, places=true_depth.places)
    out = Output.of((*batch, rows, columns), dtype, steps)._replace(places=true_rows.places)
    words = ceil_div(true_depth.size, 2) if paired else true_depth.size
    grids = [
        Grid(*sizes[:3], depth >> paired, rows, 0),
        Grid(items.size, true_rows.size, true_columns.size, words, rows, 0),
    ]
    if packs_left(rows, columns, depth >> paired):
        grids = [grid._replace(rows=grid.columns, columns=grid.rows) for grid in grids]
        return launch_matmul(right, left, out, *grids, paired=paired, transposed=True)
    return launch_matmul(left, right, out, *grids, paired=paired, transposed=False)


def _skippable(x: Matrix, y: Matrix, true: TrueSizes) -> list[Extent | None]:
    """Padding between true elements is skipped only where that leaves out whole stored rows."""
    is_single = len(x.shape) == 2
    return [
        leading(true.batch),
        true.rows if is_single and not x.is_transposed else leading(true.rows),
        leading(true.columns),
        true.depth
        if is_single and x.is_transposed and not y.is_transposed
        else leading(true.depth),
    ]
