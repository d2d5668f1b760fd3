"""Sorting, order statistics and searching."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    accepts_0d,
    aten,
    reduction_axes,
    unless_valid,
)
from dynamo_xla.lowering.ops.indexing import gather_in_bounds
from dynamo_xla.lowering.ops.reductions import reduction_padding
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, common_dtype, highest, is_float, lowest
from dynamo_xla.lowering.registry import lowers

Pair = tuple[Array, Array]


@lowers(aten.sort.default, aten.sort.stable)
@accepts_0d
def sort(x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Pair:
    order = argsort(x, dim % x.ndim, descending)
    return gather_in_bounds(x, dim % x.ndim, order), order


def _sorted_last(dtype: Any) -> Any:
    """The value that sorts last.

    Sorts are stable, so padding also follows true elements that equal it.
    """
    return np.nan if is_float(dtype) else highest(dtype)


def _sorting(x: Operand, dim: int, descending: bool, **rest: Any) -> PaddingRule:
    labels, identity = x.labels([dim], ORDERED), lowest if descending else _sorted_last
    return PaddingRule({x: labels}, [labels], reduced=[ORDERED], identity=identity, **rest)


@padding_rule(aten.sort.default, aten.sort.stable)
def sort_padding(result: Operand, x: Operand, *options: Any) -> PaddingRule:
    return _sorting(x, *options[-2:])


@context.building_block
def argsort(x: Array, axis: int, descending: bool) -> Array:
    return jnp.argsort(x, axis, stable=True, descending=descending, dtype=np.int64)


@lowers(aten.topk)
@accepts_0d
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    x = jnp.moveaxis(x, dim, -1)
    order = top_k_indices(x, k, largest)
    values = gather_in_bounds(x, x.ndim - 1, order)
    return jnp.moveaxis(values, -1, dim), jnp.moveaxis(order, -1, dim)


@padding_rule(aten.topk)
def topk_padding(
    result: Operand, x: Operand, k: Any, dim: int, largest: bool, *_: Any
) -> PaddingRule:
    return _sorting(x, dim, largest, shapes=k)


@context.building_block
def top_k_indices(x: Array, k: int, largest: bool) -> Array:
    """Along the last axis."""
    if x.dtype != np.float32 and x.dtype.itemsize >= 4:  # XLA would sort these in full
        return argsort(x, x.ndim - 1, largest)[..., :k]
    ranks = x.astype(np.float32) if largest else -x.astype(np.float32)
    # XLA ranks a NaN by its sign bit; torch ranks every NaN highest.
    nan = np.copysign(np.float32(np.nan), np.float32(1 if largest else -1))
    return lax.top_k(jnp.where(jnp.isnan(ranks), nan, ranks), k)[1]


@context.building_block
def index_of_rank(x: Array, rank: Array) -> Array:
    """The index that a stable sort of the last axis puts at `rank`."""
    return jnp.take_along_axis(argsort(x, x.ndim - 1, False), rank, -1, mode="clip")


def ranked(x: Array, dim: int, rank_in: Callable[[Array], Any]) -> Pair:
    """The element of a given rank along `dim`, and its index."""
    x = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    index = index_of_rank(x, jnp.broadcast_to(rank_in(x), x.shape[:-1])[..., None])
    value = gather_in_bounds(x, x.ndim - 1, index)
    return value.reshape(context.result_shape()), index.reshape(context.result_shape())


@lowers(aten.kthvalue)
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    return ranked(x, dim, lambda _: k - 1)


@padding_rule(aten.kthvalue)
def kthvalue_padding(result: Operand, x: Operand, k: Any, dim: int, keepdim: bool) -> PaddingRule:
    return reduction_padding(result, x, dim, ORDERED, identity=_sorted_last, values=k)


def _median_rank(rows: Array) -> Array:
    numbers = jnp.sum(~jnp.isnan(rows), -1)
    return jnp.where(numbers < rows.shape[-1], numbers, (numbers - 1) // 2)


def _nanmedian_rank(rows: Array) -> Array:
    return jnp.maximum(jnp.sum(~jnp.isnan(rows), -1) - 1, 0) // 2


def _register_median(op: Any, rank_in: Callable[[Array], Array]) -> None:
    @lowers(op.dim)
    def along_dim(x: Array, dim: int, keepdim: bool = False) -> Pair:
        return ranked(x, dim, rank_in)

    @lowers(op.default)
    def overall(x: Array) -> Array:
        return ranked(x.ravel(), 0, rank_in)[0] if x.size else cast(np.nan, x.dtype)


_register_median(aten.median, _median_rank)
_register_median(aten.nanmedian, _nanmedian_rank)


def _pad_median(packet: Any, *, skips_nan: bool) -> None:
    @padding_rule(packet.dim, packet.default)
    def median(result: Operand, x: Operand, dim: int | None = None, *_: Any) -> PaddingRule:
        def lower(op: PaddedOp) -> Any:
            count = op[x].count(reduction_axes(dim, x.rank))

            def rank_in(rows: Array) -> Array:
                numbers = jnp.minimum(jnp.sum(~jnp.isnan(rows), -1), count)
                middle = jnp.maximum(numbers - 1, 0) // 2
                return middle if skips_nan else jnp.where(numbers < count, numbers, middle)

            if dim is None:
                return ranked(op[x].array.ravel(), 0, rank_in)[0]
            return ranked(op[x].array, dim, rank_in)

        return reduction_padding(result, x, dim, ORDERED, identity=_sorted_last, lower=lower)


_pad_median(aten.median, skips_nan=False)


_pad_median(aten.nanmedian, skips_nan=True)


@lowers(aten.searchsorted)
def searchsorted(
    sequence: Array,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    dtype = common_dtype()
    sequence, values = cast(sequence, dtype), cast(values, dtype)
    if sorter is not None:
        sequence = jnp.take_along_axis(sequence, sorter, -1)

    def search(row: Array, wanted: Array) -> Array:
        return jnp.searchsorted(row, wanted, "right" if right or side == "right" else "left")

    for _ in range(sequence.ndim - 1):
        search = jax.vmap(search)
    return search(sequence, values)


@padding_rule(aten.searchsorted)
def searchsorted_padding(
    result: Operand, sequence: Operand, values: Any, *options: Any
) -> PaddingRule:
    operands = {x: x.labels([-1]) for x in leaves([sequence, options], Operand)}
    return PaddingRule(
        operands | {x: x.labels() for x in leaves(values, Operand)}, [result.labels()]
    )


@lowers(aten.bucketize, refuses=unless_valid(lambda edges: edges.dim() == 1, "boundaries"))
def bucketize(values: Any, boundaries: Array, **options: Any) -> Array:
    return searchsorted(boundaries, values, **options)


@padding_rule(aten.bucketize)
def bucketize_padding(result: Operand, values: Any, *_: Any) -> PaddingRule:
    return PaddingRule({x: x.labels() for x in leaves(values, Operand)}, [result.labels()])
