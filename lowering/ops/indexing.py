"""Reading elements by index. Every index from the user is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.errors import OutOfBounds
from dynamo_xla.lowering import context, nodes, support
from dynamo_xla.lowering.ops.common import (
    EXPANDED_FROM,
    along,
    aten,
    checked_index,
)
from dynamo_xla.lowering.padding.arrays import Padded
from dynamo_xla.lowering.padding.rules import (
    FREE,
    ORDERED,
    Labels,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    size_product,
)
from dynamo_xla.lowering.registry import lowers

Indices = Sequence[Array | None]
IN_BOUNDS = "promise_in_bounds"


def has_mask(node: Node) -> bool:
    indices = nodes.tensors_in(nodes.argument(node, "indices"))
    return any(index.dtype in (torch.bool, torch.uint8) for index in indices)


def subscript(x: Array, indices: Indices) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else checked_index(index, size, IndexError, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@lowers(aten.index.Tensor, refuses=lambda node: support.SHAPE_FROM_DATA if has_mask(node) else None)
def index(x: Array, indices: Indices) -> Array:
    return x.at[subscript(x, indices)].get(mode=IN_BOUNDS, wrap_negative_indices=False)


def check_true_size(
    op: PaddedOp, index: Operand, x: Operand, dim: int, error: Any, *, wraps: bool = False
) -> None:
    """Check an index against a padded dimension's true size.

    The op's rule knows only the bucket's.
    """
    if op[x].padded_dims([dim]):
        op[index] = checked_index(op[index].array, op[x].size(dim).true, error, wraps=wraps)


def check_true_sizes(op: PaddedOp, indices: Sequence[Operand | None], x: Operand) -> None:
    for dim, index in enumerate(indices):
        if index is not None:
            check_true_size(op, index, x, dim, IndexError, wraps=True)


def subscript_labels(
    x: Operand, indices: Sequence[Operand | None]
) -> tuple[dict[Any, Any], list[Any]]:
    """The labels of `x` and the indices, and those of `x[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(index.rank for index in given.values())
    shared = [("index", dim) for dim in range(rank)]
    labels = x.labels(given, ORDERED)
    rest = [label for label in labels if label != ORDERED]
    first = min(given) if max(given) - min(given) < len(given) else 0
    operands = {index: shared[rank - index.rank :] for index in given.values()}
    return {x: labels, **operands}, [*rest[:first], *shared, *rest[first:]]


@padding_rule(aten.index.Tensor)
def index_padding(result: Operand, x: Operand, indices: Sequence[Operand | None]) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        check_true_sizes(op, indices, x)
        return op.plain()

    operands, labels = subscript_labels(x, indices)
    return PaddingRule(operands, [labels], checked=indices, lower=lower)


@lowers(aten._unsafe_index)
def unsafe_index(x: Array, indices: Indices) -> Array:
    return x[tuple(slice(None) if index is None else index for index in indices)]


@padding_rule(aten._unsafe_index)
def unsafe_index_padding(
    result: Operand, x: Operand, indices: Sequence[Operand | None]
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        for dim in op[x].padded_dims(d for d, each in enumerate(indices) if each is not None):
            each: Any = indices[dim]
            at = op[each].array
            op[each] = jnp.where(at < 0, at + op[x].size(dim).true, at)
        return op.plain()

    operands, labels = subscript_labels(x, indices)
    return PaddingRule(operands, [labels], lower=lower)


def take(x: Array, index: Array, dim: int) -> Array:
    return jnp.take(x, index, dim, mode="clip")


@lowers(aten.index_select.default)
def index_select(x: Array, dim: int, index: Array) -> Array:
    if x.ndim == 0:
        return index_select(x[None], 0, index).reshape(())
    return take(x, checked_index(index.ravel(), x.shape[dim], OutOfBounds), dim)


@padding_rule(aten.index_select.default)
def index_select_padding(result: Operand, x: Operand, dim: int, index: Operand) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        check_true_size(op, index, x, dim, OutOfBounds)
        return op.plain()

    operands: dict[Operand, Labels] = {x: x.labels([dim], ORDERED), index: ["index"]}
    return PaddingRule(operands, [x.labels([dim], "index")], checked=[index], lower=lower)


def _coordinates(x: Array) -> list[Array]:
    """As `jnp.indices(x.shape, sparse=True)`, which takes no symbolic sizes."""
    return [along(jnp.arange(size), dim, x.ndim) for dim, size in enumerate(x.shape)]


def positions_along(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The subscript that `gather` and `scatter` mean by one index tensor.

    Where it was expanded over the whole of the last dimensions, it names runs and not elements.
    """
    dim, source = dim % x.ndim, context.noted(index, EXPANDED_FROM)
    while source is not None and index.ndim > dim + 1 and source.shape[index.ndim - 1] == 1:
        if index.shape[-1] != x.shape[index.ndim - 1]:
            break
        index = index[..., 0]
    grid = _coordinates(index)
    grid[dim] = checked_index(index, x.shape[dim], RuntimeError)
    return tuple(grid)


@context.building_block
def addressed(x: Array, at: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
    """A reshaped `x`, and a subscript of it that names the same elements as `at` does."""
    return x, tuple(at)


def _read(x: Array, at: Sequence[Array]) -> Array:
    x, at = addressed(x, at)
    return x.at[at].get(mode=IN_BOUNDS, wrap_negative_indices=False)


def gather_in_bounds(x: Array, axis: int, index: Array) -> Array:
    """`gather`, for an index that is known to be in range."""
    grid = _coordinates(index)
    grid[axis] = index
    return _read(x, grid)


@lowers(aten.gather.default)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x, wanted = (each if each.ndim else each[None] for each in (x, index))
    return _read(x, positions_along(x, dim, wanted)).reshape(index.shape)


def gather_labels(group: Sequence[Operand], dim: int) -> list[Any]:
    """The padding labels of a gather or scatter.

    An index may be smaller than its tensors, so the true elements must then come first.
    """
    labels = []
    for each in range(group[0].rank):
        found = {symints.expr_or_int(x.example.shape[each]) for x in group if x.rank}
        labels.append(each if len(found) == 1 and each != dim % group[0].rank else ORDERED)
    return labels


@padding_rule(aten.gather.default)
def gather_padding(result: Operand, x: Operand, dim: int, index: Operand, *_: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        check_true_size(op, index, x, dim, RuntimeError)
        return op.plain()

    labels = gather_labels([x, index], dim) if x.rank == index.rank else [ORDERED]
    return PaddingRule({x: labels, index: labels}, [labels], checked=[index], lower=lower)


@lowers(aten.take)
def take_flat(x: Array, index: Array) -> Array:
    return take(x.ravel(), checked_index(index, x.size, IndexError, wraps=True), 0)


def flattened(x: Padded) -> Padded:
    return x.reshaped([size_product(factor for axis in x.axes for factor in axis)]).compact()


@padding_rule(aten.take)
def take_padding(result: Operand, x: Operand, index: Operand) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        flat = flattened(op[x])
        at = checked_index(op[index].array, flat.size(0).true, IndexError, wraps=True)
        return take(flat.array, at, 0)

    operands: dict[Operand, Labels] = {x: [FREE] * x.rank, index: index.labels()}
    return PaddingRule(operands, [index.labels()], checked=[index], lower=lower)
