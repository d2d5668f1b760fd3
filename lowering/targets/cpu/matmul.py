"""Matmuls with few rows or narrow weights, for which XLA:CPU's own form is slow."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import common, matmul
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.promotion import is_float, widen
from dynamo_xla.lowering.targets.cpu import casts, channels_last
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

_FEW_ROWS, _SOME_ROWS = 32, 128
#: A matmul with one row is shared among threads from this size of weight on.
_SHARED_WEIGHT_SIZE, _MAX_SHARES = 1 << 16, 16
#: The most elements of a narrow weight that are widened at once. They should stay in cache.
_BLOCK_SIZE = 1 << 20
#: One row times a narrow weight is cut into so many parts, each a multiple of a vector.
_PART_COUNTS, _VECTOR = range(12, 3, -1), 16
_TRANSPOSE_OF = "transpose of"
_TRANSPOSES = {"aten.t.default", "aten.transpose.int", "aten.permute.default"}


@CPU.replaces(matmul.operand)
def operand(x: Array) -> Array:
    """Widen 16-bit floats, which XLA:CPU cannot multiply in every shape."""
    return widen(x)


@CPU.replaces(common.permuted)
def permuted(x: Array, order: Sequence[int]) -> Array:
    """Transpose, and note the source of a transposed matrix, such as the weight of `nn.Linear`."""
    result = channels_last.permuted(x, order)
    if x.ndim > 1 and tuple(order) == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
        if (earlier := transpose_source(x)) is not None:
            return earlier
        context.note(result, _TRANSPOSE_OF, x)
    return result


def transpose_source(matrices: Array) -> Array | None:
    return context.noted(matrices, _TRANSPOSE_OF)


def times_transposed(x: Array, weight: Array) -> Array:
    if has_few_rows(x.shape[0]):
        return _few_rows_matmul(operand(x), operand(weight))
    return einsum("ri,oi->ro", x, weight)


def over_rows(left: Array, right: Array) -> Array:
    return einsum("ri,ro->io", left, right)


@CPU.replaces(matmul.matmul)
def cpu_matmul(x: Array, y: Array) -> Array:
    result = _matmul(x, y)
    # Fused with a reduction, it would cost the whole program its YNNPACK reductions; see
    # `compile_faults.py`. A transpose, though, XLA folds into the matmul.
    is_transposed = any(nodes.op_name(user) in _TRANSPOSES for user in context.current().node.users)
    return result if is_transposed else lax.optimization_barrier(result)


def _matmul(x: Array, y: Array) -> Array:
    if y.ndim != 2:
        return context.portable_form(matmul.matmul)(x, y)
    weight, is_transposed = as_stored(y)
    if weight.dtype.itemsize < 4 and is_float(x.dtype) and x.dtype.itemsize <= 4:
        return _narrow_matmul(x, weight, is_transposed)
    turned = transpose_source(y)
    if turned is not None and _streams(x.shape[0], turned):
        return _few_rows_matmul(x, turned)
    return _times(x, y)


def _streams(rows: Any, weight: Array) -> bool:
    """Whether it pays to transpose the rows and the result, so as not to pack the weight."""
    if has_few_rows(rows) or not isinstance(rows * weight.size, int):
        return has_few_rows(rows)
    return rows <= _SOME_ROWS and rows % _VECTOR == 0 and min(weight.shape) >= 6 * rows


def _times(x: Array, y: Array) -> Array:
    if x.shape[0] == 1 and (count := _share_count(y)) > 1:
        shares = einsum("bk,bkn->bn", x.reshape(count, -1), y.reshape(count, -1, y.shape[1]))
        return lax.optimization_barrier(shares).sum(0)[None]
    return context.portable_form(matmul.matmul)(x, y)


def as_stored(matrix: Array) -> tuple[Array, bool]:
    """The array that a matrix was widened or transposed from, and whether it was transposed."""
    if (narrow := casts.before_widening(matrix)) is not None:
        return as_stored(narrow)
    if (turned := transpose_source(matrix)) is not None:
        source, is_transposed = as_stored(turned)
        return source, not is_transposed
    return matrix, False


def _narrow_matmul(x: Array, weight: Array, is_transposed: bool) -> Array:
    """Multiply by a 16-bit or 8-bit weight, widening it in pieces as it is read."""
    rows, is_bfloat16 = x.shape[0], weight.dtype == jnp.bfloat16
    is_static = all(isinstance(size, int) for size in (*x.shape, *weight.shape))
    is_large = is_static and weight.size >= _SHARED_WEIGHT_SIZE and min(weight.shape) >= _FEW_ROWS
    if not is_large or context.current().partitioned:
        return _by_widened_blocks(widen(x), weight, is_transposed)
    if rows > 1 and x.dtype == weight.dtype and is_bfloat16:
        dimensions = ((1,), (int(is_transposed),)), ((), ())
        operands = materialize(x), materialize(weight)
        return lax.optimization_barrier(lax.dot_general(*operands, dimensions, None, np.float32))
    inner = weight.shape[1]
    parts = next((n for n in _PART_COUNTS if inner % (n * _VECTOR) == 0), None)
    if (
        rows > 1
        or not is_transposed
        or parts is None
        or weight.dtype not in (jnp.bfloat16, np.int8)
    ):
        return _by_widened_blocks(widen(x), weight, is_transposed)
    # Added up side by side, the parts make one vectorised loop, and leave a short reduction.
    x, weight = lax.optimization_barrier((widen(x), weight))
    pairs = zip(jnp.split(x, parts, 1), jnp.split(_as_float32(weight), parts, 1), strict=True)
    return lax.optimization_barrier(sum(a * b for a, b in pairs)).sum(1)[None]


def _as_float32(narrow: Array) -> Array:
    if narrow.dtype != jnp.bfloat16:
        return narrow.astype(np.float32)
    return _from_bfloat16_bits(narrow.view(np.uint16))


def _from_bfloat16_bits(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _by_widened_blocks(x: Array, weight: Array, is_transposed: bool) -> Array:
    # Tied to `x`, or XLA would widen all the weights of a model before it starts.
    x, weight = lax.optimization_barrier((x, weight))
    multiply, axis = (times_transposed, 0) if is_transposed else (_times, 1)

    def times(block: Array) -> Array:
        return multiply(x, lax.optimization_barrier(block.astype(x.dtype)))

    is_static = isinstance(weight.size, int) and not context.current().partitioned
    if not is_static or weight.size <= _BLOCK_SIZE:
        return times(weight)
    outputs = weight.shape[axis]
    count = -(-weight.size // _BLOCK_SIZE)
    width = min(-(-outputs // (count * _MAX_SHARES)) * _MAX_SHARES, outputs)

    def fill(index: Array, y: Array) -> Array:
        """Write one block of the result. The last block may overlap the one before."""
        part = times(_block(weight, index * width, width, axis))
        return lax.dynamic_update_slice_in_dim(y, part, index * width, 1)

    return lax.fori_loop(0, -(-outputs // width), fill, jnp.zeros((x.shape[0], outputs), x.dtype))


def _block(weight: Array, start: Array, width: int, axis: int) -> Array:
    if weight.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(weight, start, width, axis)
    # XLA would widen all of a bfloat16 array to take a slice of it, or convert it before the loop.
    weight, start = lax.optimization_barrier((weight, start))
    bits = lax.dynamic_slice_in_dim(weight.view(np.uint16), start, width, axis)
    return _from_bfloat16_bits(bits)


@CPU.lowers(aten._int_mm)
def int_mm(x: Array, y: Array) -> Array:
    """An int8 matmul in YNNPACK, which needs at least two rows."""
    rows = jnp.pad(x, [(0, 1), (0, 0)]) if x.shape[0] == 1 else x
    weight, is_transposed = as_stored(y)
    dimensions = ((1,), (int(is_transposed),)), ((), ())
    result = lax.dot_general(lax.optimization_barrier(rows), weight, dimensions, None, np.int32)
    return lax.optimization_barrier(result)[: x.shape[0]]


def has_few_rows(rows: Any) -> bool:
    return isinstance(rows, int) and rows <= _FEW_ROWS


def _share_count(weight: Array) -> int:
    """The batch size to split a matrix-vector product into.

    XLA:CPU runs a lone one on one thread.
    """
    is_large = isinstance(weight.size, int) and weight.size >= _SHARED_WEIGHT_SIZE
    is_whole = not context.current().partitioned and jnp.issubdtype(weight.dtype, jnp.floating)
    return math.gcd(len(weight), _MAX_SHARES) if is_large and is_whole else 1


def _few_rows_matmul(x: Array, weight: Array) -> Array:
    """`x @ weight.T` with the weight on the left, where XLA:CPU streams it without repacking."""
    if len(x) == 1 and (count := _share_count(weight)) > 1:
        copies = lax.optimization_barrier(jnp.broadcast_to(x, (count, x.shape[1])))
        return einsum("bnk,bk->bn", weight.reshape(count, -1, x.shape[1]), copies).reshape(1, -1)
    if len(x) == 1:
        return (weight @ x[0])[None]
    # Without the barriers XLA would fold the transposes, and swap the operands back.
    return lax.optimization_barrier(weight @ lax.optimization_barrier(x.T)).T
