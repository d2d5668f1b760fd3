"""Matrix products with few rows, which XLA:CPU would run on one thread or after repacking."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import matmul, views
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.targets.cpu import channels_last
from dynamo_xla.lowering.targets.cpu.target import CPU

_FEW_ROWS = 32
#: A product with one row is shared among threads from this size of weight on.
_SHARED_WEIGHT_SIZE, _MAX_SHARES = 1 << 16, 16
_TRANSPOSE_OF = "transpose of"


@CPU.replaces(matmul.operand)
def operand(x: Array) -> Array:
    """XLA:CPU cannot multiply 16-bit floats in every shape."""
    return widen(x)


@CPU.replaces(views.permuted)
def permuted(x: Array, order: Sequence[int]) -> Array:
    """Remembers a matrix that is stored the other way round, as the weight of `nn.Linear` is."""
    result = channels_last.permuted(x, order)
    if x.ndim > 1 and tuple(order) == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
        if (earlier := stored_turned(x)) is not None:
            return earlier
        context.note(result, _TRANSPOSE_OF, x)
    return result


def stored_turned(matrices: Array) -> Array | None:
    return context.noted(matrices, _TRANSPOSE_OF)


def times_transposed(x: Array, weight: Array) -> Array:
    if has_few_rows(x.shape[0]):
        return _few_rows_product(operand(x), operand(weight))
    return einsum("ri,oi->ro", x, weight)


def over_rows(left: Array, right: Array) -> Array:
    return einsum("ri,ro->io", left, right)


@CPU.replaces(matmul.product)
def product(x: Array, y: Array) -> Array:
    if y.ndim == 2 and has_few_rows(x.shape[0]):
        weight = context.noted(y, _TRANSPOSE_OF)
        if weight is not None:
            return _few_rows_product(operand(x), operand(weight))
        if len(x) == 1 and (count := _share_count(y)) > 1:
            blocks = operand(y).reshape(count, -1, y.shape[1])
            shares = einsum("bk,bkn->bn", x.reshape(count, -1), blocks)
            return lax.optimization_barrier(shares).sum(0)[None]
    return context.portable_form(matmul.product)(x, y)


def has_few_rows(rows: Any) -> bool:
    return isinstance(rows, int) and rows <= _FEW_ROWS


def _share_count(weight: Array) -> int:
    """XLA:CPU gives a matrix-vector product one thread, but spreads a batch of them over all."""
    is_large = isinstance(weight.size, int) and weight.size >= _SHARED_WEIGHT_SIZE
    is_whole = not context.current().partitioned and jnp.issubdtype(weight.dtype, jnp.floating)
    return math.gcd(len(weight), _MAX_SHARES) if is_large and is_whole else 1


def _few_rows_product(x: Array, weight: Array) -> Array:
    """`x @ weight.T` with the weight on the left, where XLA:CPU streams it without repacking."""
    if len(x) == 1 and (count := _share_count(weight)) > 1:
        copies = lax.optimization_barrier(jnp.broadcast_to(x, (count, x.shape[1])))
        return einsum("bnk,bk->bn", weight.reshape(count, -1, x.shape[1]), copies).reshape(1, -1)
    if len(x) == 1:
        return (weight @ x[0])[None]
    # Without the barriers XLA would fold the transposes, and swap the operands back.
    return lax.optimization_barrier(weight @ lax.optimization_barrier(x.T)).T
