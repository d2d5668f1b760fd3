"""Products in groups, one tile of rows at a time.

XLA:CPU would multiply every row by every matrix, and mask the results.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import grouped
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.promotion import widened
from dynamo_xla.lowering.targets.cpu import matmul
from dynamo_xla.lowering.targets.cpu.target import CPU

#: As multiples of the average group. Each tile reads a whole matrix, so most groups take one.
_TILE_SIZES = 0.5, 1, 1.5, 2, 3
_MAX_TILE_ROWS = 512

#: From a tile's size, its group, its first row and the group's end, to its result.
Tile = Callable[[int, Array, Array, Array], Array]


def _tile_sizes(rows: int, groups: int) -> list[int]:
    sizes = (-(-max(int(rows / groups * factor), 1) // 4) * 4 for factor in _TILE_SIZES)
    return sorted({min(size, rows, _MAX_TILE_ROWS) for size in sizes})


def _over_tiles(
    sizes: list[int], ends: Array, tile: Tile, keep: Callable[..., Array], blank: Array
) -> Array:
    """Calls `keep(whole, result, group, start)` for each tile in turn. Empty groups have none."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, whole = state
        group = jnp.sum(ends <= start)
        choice = jnp.sum(np.array(sizes[:-1], np.int64) < ends[group] - start)
        branches = [functools.partial(tile, size) for size in sizes]
        result = lax.switch(choice, branches, group, start, ends[group])
        following = jnp.minimum(start + jnp.array(sizes)[choice], ends[group])
        return following, keep(whole, result, group, start)

    return lax.while_loop(lambda state: state[0] < ends[-1], step, (jnp.int64(0), blank))[1]


def _in_order(ends: Array, rows: int) -> Array:
    """So that the loop ends, whatever the data."""
    return lax.cummax(jnp.clip(ends.astype(np.int64), 0, rows))


def _with_margin(rows: Array, margin: int) -> Array:
    return jnp.pad(rows, [(0, margin), (0, 0)])


def _can_tile(*arrays: Array) -> bool:
    is_static = all(isinstance(x.size, int) and x.size for x in arrays)
    return is_static and not context.current().partitioned


@CPU.replaces(grouped.each_by_its_matrix)
def each_by_its_matrix(rows: Array, matrices: Array, ends: Array) -> Array:
    if not _can_tile(rows, matrices):
        return context.portable_form(grouped.each_by_its_matrix)(rows, matrices, ends)
    sizes, ends = _tile_sizes(len(rows), len(matrices)), _in_order(ends, len(rows))
    padded, turned = _with_margin(rows, sizes[-1]), matmul.stored_turned(matrices)

    def tile(size: int, group: Array, start: Array, end: Array) -> Array:
        part = lax.dynamic_slice_in_dim(padded, start, size)
        if turned is None:
            result = einsum("ri,io->ro", part, matrices[group])
        else:
            result = matmul.times_transposed(part, turned[group])
        return _with_margin(result, sizes[-1] - size)

    def keep(whole: Array, result: Array, group: Array, start: Array) -> Array:
        """What reaches past the group is overwritten by the next."""
        return lax.dynamic_update_slice_in_dim(whole, result, start, 0)

    blank = jnp.zeros((len(padded), matrices.shape[-1]), widened(rows.dtype))
    whole = _over_tiles(sizes, ends, tile, keep, blank)[: len(rows)]
    return jnp.where(jnp.arange(len(rows))[:, None] < ends[-1], whole, 0)


@CPU.replaces(grouped.summed_over_each_group)
def summed_over_each_group(left: Array, right: Array, ends: Array) -> Array:
    if not _can_tile(left, right, ends):
        return context.portable_form(grouped.summed_over_each_group)(left, right, ends)
    sizes, ends = _tile_sizes(len(left), len(ends)), _in_order(ends, len(left))
    padded = [_with_margin(x, sizes[-1]) for x in (left, right)]

    def tile(size: int, group: Array, start: Array, end: Array) -> Array:
        is_inside = (start + jnp.arange(size) < end)[:, None]
        parts = (jnp.where(is_inside, lax.dynamic_slice_in_dim(x, start, size), 0) for x in padded)
        return matmul.over_rows(*parts)

    def keep(whole: Array, result: Array, group: Array, start: Any) -> Array:
        return lax.dynamic_update_index_in_dim(whole, whole[group] + result, group, 0)

    blank = jnp.zeros((len(ends), left.shape[1], right.shape[1]), widened(left.dtype))
    return _over_tiles(sizes, ends, tile, keep, blank)
