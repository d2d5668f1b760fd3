"""Reading elements by index. Every index from the user is checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.errors import OutOfBounds
from dynamo_xla.lowering import context, nodes, support
from dynamo_xla.lowering.ops.common import along, aten, checked_index
from dynamo_xla.lowering.ops.views import EXPANDED_FROM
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


@lowers(aten._unsafe_index)
def unsafe_index(x: Array, indices: Indices) -> Array:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def take(x: Array, index: Array, dim: int) -> Array:
    return jnp.take(x, index, dim, mode="clip")


@lowers(aten.index_select.default)
def index_select(x: Array, dim: int, index: Array) -> Array:
    if x.ndim == 0:
        return index_select(x[None], 0, index).reshape(())
    return take(x, checked_index(index.ravel(), x.shape[dim], OutOfBounds), dim)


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


def picked(x: Array, axis: int, index: Array) -> Array:
    """`gather`, for an index that is known to be in range."""
    grid = _coordinates(index)
    grid[axis] = index
    return _read(x, grid)


@lowers(aten.gather.default)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x, wanted = (each if each.ndim else each[None] for each in (x, index))
    return _read(x, positions_along(x, dim, wanted)).reshape(index.shape)


@lowers(aten.take)
def take_flat(x: Array, index: Array) -> Array:
    return take(x.ravel(), checked_index(index, x.size, IndexError, wraps=True), 0)
