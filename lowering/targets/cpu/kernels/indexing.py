"""Gathers and scatter-adds that touch much of their tensor. XLA's do less for a few elements."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from dynamo_xla.kernels import indexing as kernels
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import scatter
from dynamo_xla.lowering.ops.common import EXPANDED_FROM, aten, checked_index
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    eager_strides,
    is_along_rows,
    is_large,
    is_worth,
    kernel_block,
    kernel_rule,
    stored,
    takes,
)

#: At least one element in so many is touched.
_SPARSEST = 8
#: Shorter rows would not fill a vector.
_MIN_ROW = 8


def _suits(x: Array, dim: int, index: Array) -> bool:
    is_dense = index.shape[:-1] == x.shape[:-1] and index.size * _SPARSEST >= x.size
    is_stored = index.ndim == x.ndim and context.noted(index, EXPANDED_FROM) is None
    return is_along_rows(x, dim) and is_dense and is_stored


def _checked(size: int, y: Array, culprits: Array) -> Array:
    checked_index(culprits, size, RuntimeError)
    return y


@kernel_rule(aten.gather.default)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array | None:
    return _checked(x.shape[-1], *kernels.gather(x, index)) if _suits(x, dim, index) else None


@kernel_rule(aten.scatter_add.default)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array | None:
    is_plain = context.current().true_indices is None and context.write_condition() is None
    fits = source.shape == index.shape and source.dtype == x.dtype
    if not (is_plain and fits and _suits(x, dim, index) and x.shape[-1] <= kernels.MAX_SUMS):
        return None
    return _checked(x.shape[-1], *kernels.scatter_add(x, index, source))


@kernel_block(scatter.added_rows)
def added_rows(x: Array, index: Array, rows: Array) -> Array | None:
    width = math.prod(x.shape[1:])
    if not (takes(x, rows) and is_large(x) and width >= _MIN_ROW):
        return None
    if index.size * _SPARSEST < len(x):
        return None
    rows = jnp.broadcast_to(stored(rows), (*index.shape, *x.shape[1:])).reshape(-1, width)
    given = stored(x).reshape(-1, width), len(x), index.ravel(), rows
    return kernels.index_add(*given, context.result_dtype()).reshape(x.shape)


@kernel_rule(aten.embedding.default)
def embedding(weight: Array, indices: Array, *_: Any) -> Array | None:
    """XLA copies rows of float32 as quickly, but 16-bit floats one by one."""
    is_narrow = takes(weight) and weight.dtype.itemsize == 2 and weight.shape[1] % 2 == 0
    if not (is_narrow and is_worth(indices.size * weight.shape[1]) and eager_strides(0)[1] == 1):
        return None
    return kernels.take_rows(weight, checked_index(indices, len(weight), IndexError))


@kernel_rule(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Array, indices: Array, rows: int, padding: int, scale_by_frequency: bool
) -> Array | None:
    if scale_by_frequency or not (takes(grad) and is_large(grad) and rows):
        return None
    at = jnp.where(indices == padding, -1, indices).ravel()
    return kernels.index_add(None, rows, at, grad.reshape(len(at), -1), context.result_dtype())
