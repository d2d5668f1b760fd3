"""Grouped matmuls. XLA:CPU would multiply every row by every matrix, and mask the results.

The first rows of all groups make one batched matmul, which reads the matrices where they lie.
The rest follow a tile at a time, and each tile has to copy its matrix.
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
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

#: As multiples of the average group.
_TILE_SIZES = 0.25, 0.5, 1, 1.5, 2, 3
_MAX_TILE_ROWS = 512
#: Average groups for which a batched matmul pays. Below, most matrices are not needed at all.
#: Above, a copy costs less than the rows that a small group leaves empty.
_BATCHED_GROUPS = range(4, 128)
_HEADROOM = 1.25

#: From a tile's size, its group, its first row and the group's end, to its result.
Tile = Callable[[int, Array, Array, Array], Array]


def _in_fours(rows: float) -> int:
    return -(-max(int(rows), 1) // 4) * 4


def _tile_sizes(rows: int, groups: int) -> list[int]:
    return sorted({min(_in_fours(rows / groups * n), rows, _MAX_TILE_ROWS) for n in _TILE_SIZES})


def _batched_rows(rows: int, groups: int) -> int:
    return _in_fours(rows / groups * _HEADROOM) if rows // groups in _BATCHED_GROUPS else 0


def _starts(ends: Array) -> Array:
    return jnp.pad(ends[:-1], (1, 0))


def _first_rows(x: Array, ends: Array, count: int) -> Array:
    """[group, row, column], with zeros past the end of a group."""
    places = _starts(ends)[:, None] + jnp.arange(count)
    return materialize(
        jnp.where((places < ends[:, None])[..., None], x.at[places].get(mode="clip"), 0)
    )


def _over_tiles(
    sizes: list[int], ends: Array, done: int, tile: Tile, keep: Callable[..., Array], whole: Array
) -> Array:
    """Calls `keep(whole, result, group, start)` for the tiles past `done` rows of each group."""
    firsts = _starts(ends) + done
    open_ends = jnp.where(firsts < ends, ends, 0)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        group = jnp.argmax(state[0] < open_ends)
        start, end = jnp.maximum(state[0], firsts[group]), ends[group]
        choice = jnp.sum(np.array(sizes[:-1], np.int64) < end - start)
        branches = [functools.partial(tile, size) for size in sizes]
        result = lax.switch(choice, branches, group, start, end)
        following = jnp.minimum(start + jnp.array(sizes)[choice], end)
        return following, keep(state[1], result, group, start)

    last = open_ends.max()
    return lax.while_loop(lambda state: state[0] < last, step, (jnp.int64(0), whole))[1]


def _in_order(ends: Array, rows: int) -> Array:
    """Sort and clamp the groups' ends, so that the loop ends whatever the data."""
    return lax.cummax(jnp.clip(ends.astype(np.int64), 0, rows))


def _with_margin(rows: Array, margin: int) -> Array:
    return jnp.pad(rows, [(0, margin), (0, 0)])


def _can_tile(*arrays: Array) -> bool:
    is_static = all(isinstance(x.size, int) and x.size for x in arrays)
    return is_static and not context.current().partitioned


@CPU.replaces(grouped.ragged_matmul)
def ragged_matmul(rows: Array, matrices: Array, ends: Array) -> Array:
    if not _can_tile(rows, matrices):
        return context.portable_form(grouped.ragged_matmul)(rows, matrices, ends)
    sizes, ends = _tile_sizes(len(rows), len(matrices)), _in_order(ends, len(rows))
    padded, turned = _with_margin(rows, sizes[-1]), matmul.transpose_source(matrices)

    def tile(size: int, group: Array, start: Array, end: Array) -> Array:
        part = lax.dynamic_slice_in_dim(padded, start, size)
        if turned is None:
            result = einsum("ri,io->ro", part, matrices[group])
        else:
            result = matmul.times_transposed(part, turned[group])
        return _with_margin(result, sizes[-1] - size)

    def keep(whole: Array, result: Array, group: Array, start: Array) -> Array:
        """Write one tile's result. What reaches past its group is overwritten by the next."""
        return lax.dynamic_update_slice_in_dim(whole, result, start, 0)

    blank = jnp.zeros((len(padded), matrices.shape[-1]), widened(rows.dtype))
    done, places = _batched_rows(len(rows), len(matrices)), jnp.arange(len(rows))
    whole = _over_tiles(sizes, ends, done, tile, keep, blank)[: len(rows)]
    if done:
        firsts = _first_rows(rows, ends, done)
        if turned is None:
            results = einsum("gri,gio->gro", firsts, matrices)
        else:
            # On the left, the matrices are not repacked.
            results = materialize(einsum("goi,gir->gor", turned, materialize(firsts.mT))).mT
        groups = jnp.sum(ends[:-1] <= places[:, None], 1)
        within = places - _starts(ends)[groups]
        found = materialize(results).at[groups, within].get(mode="clip")
        whole = jnp.where(within[:, None] < done, found, whole)
    return jnp.where(places[:, None] < ends[-1], whole, 0)


@CPU.replaces(grouped.ragged_outer_matmul)
def ragged_outer_matmul(left: Array, right: Array, ends: Array) -> Array:
    if not _can_tile(left, right, ends):
        return context.portable_form(grouped.ragged_outer_matmul)(left, right, ends)
    sizes, ends = _tile_sizes(len(left), len(ends)), _in_order(ends, len(left))
    padded = [_with_margin(x, sizes[-1]) for x in (left, right)]

    def tile(size: int, group: Array, start: Array, end: Array) -> Array:
        is_inside = (start + jnp.arange(size) < end)[:, None]
        parts = (jnp.where(is_inside, lax.dynamic_slice_in_dim(x, start, size), 0) for x in padded)
        return matmul.over_rows(*parts)

    def keep(whole: Array, result: Array, group: Array, start: Any) -> Array:
        return lax.dynamic_update_index_in_dim(whole, whole[group] + result, group, 0)

    # The result has to be written in any case, so even a few rows are worth a batched matmul.
    done = _in_fours(min(len(left) / len(ends) * _HEADROOM, _BATCHED_GROUPS.stop))
    firsts = materialize(_first_rows(left, ends, done).mT), _first_rows(right, ends, done)
    return _over_tiles(sizes, ends, done, tile, keep, einsum("gir,gro->gio", *firsts))
