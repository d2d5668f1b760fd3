"""Matrix products."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.arithmetic import scaled
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast, widen, widened
from dynamo_xla.lowering.registry import lowers

_FEW_ROWS = 32
#: A product with one row is shared among threads from this size of weight on.
_SHARED_WEIGHT_SIZE, _MAX_SHARES = 1 << 16, 16


def operand(x: Array) -> Array:
    """Accelerators multiply 16-bit floats natively; XLA:CPU cannot in every shape."""
    return widen(x) if context.on_cpu() else x


def einsum(equation: str, x: Array, y: Array) -> Array:
    """A product that accumulates in at least 32 bits."""
    return jnp.einsum(equation, operand(x), operand(y), preferred_element_type=widened(x.dtype))


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(x: Array, y: Array, out_dtype: Any = None) -> Array:
    if context.on_cpu() and y.ndim == 2 and has_few_rows(x.shape[0]):
        weight = context.noted(y, "transpose of")
        if weight is not None:
            return _few_rows_product(operand(x), operand(weight))
        if len(x) == 1 and (count := _share_count(y)) > 1:
            blocks = operand(y).reshape(count, -1, y.shape[1])
            return einsum("bk,bkn->bn", x.reshape(count, -1), blocks).sum(0)[None]
    batch = tuple(range(x.ndim - 2))
    dimensions = ((x.ndim - 1,), (len(batch),)), (batch, batch)
    return lax.dot_general(operand(x), operand(y), dimensions, None, widened(x.dtype))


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


@lowers(aten.vdot)
def vdot(x: Array, y: Array) -> Array:
    return matmul(jnp.conj(x), y)


@lowers(aten._int_mm)
def int_mm(x: Array, y: Array) -> Array:
    return matmul(cast(x, np.int32), cast(y, np.int32))


def _plus(bias: Array, product: Array, beta: Any, alpha: Any) -> Array:
    product, bias = scaled(product, alpha), cast(bias, product.dtype)
    # With beta 0 the bias is ignored, NaN included.
    if isinstance(beta, jax.Array):
        return product + jnp.where(beta == 0, 0, scaled(bias, beta))
    return product if beta == 0 else product + scaled(bias, beta)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv, runtime=("beta", "alpha"))
def addmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, matmul(x, y), beta, alpha)


@lowers(aten.addbmm, runtime=("beta", "alpha"))
def addbmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, einsum("bij,bjk->ik", x, y), beta, alpha)


@lowers(aten._trilinear)
def trilinear(*args: Any) -> Array:
    factors, expansions, summed = args[:3], args[3:6], args[6]
    rank = factors[0].ndim + len(expansions[0])
    terms: list[Any] = []
    for factor, missing in zip(factors, expansions, strict=True):
        terms += [widen(factor), [d for d in range(rank) if d not in missing]]
    return jnp.einsum(*terms, [d for d in range(rank) if d not in summed])
