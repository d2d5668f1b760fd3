"""Matmuls that no kernel takes, and how the operands of any matmul lie in memory."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import common, matmul
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.targets.cpu import casts, layout
from dynamo_xla.lowering.targets.cpu.target import CPU

_TRANSPOSE_OF = "transpose of"
_TRANSPOSES = {"aten.t.default", "aten.transpose.int", "aten.permute.default"}


@CPU.replaces(matmul.operand)
def operand(x: Array) -> Array:
    """Widen 16-bit floats, which XLA:CPU cannot multiply in every shape."""
    return widen(x)


@CPU.replaces(common.permuted)
def permuted(x: Array, order: Sequence[int]) -> Array:
    """Transpose, and note the source of a transposed matrix, such as the weight of `nn.Linear`."""
    result = layout.permuted(x, order)
    if x.ndim > 1 and tuple(order) == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
        if (earlier := transpose_source(x)) is not None:
            return earlier
        context.note(result, _TRANSPOSE_OF, x)
    return result


def transpose_source(matrices: Array) -> Array | None:
    return context.noted(matrices, _TRANSPOSE_OF)


@CPU.replaces(matmul.matmul)
def cpu_matmul(x: Array, y: Array) -> Array:
    result = context.portable_form(matmul.matmul)(x, y)
    # Fused with a reduction, it would cost the whole program its YNNPACK reductions; see
    # `workarounds/compile_faults.py`. A transpose, though, XLA folds into the matmul.
    is_transposed = any(nodes.op_name(user) in _TRANSPOSES for user in context.current().node.users)
    return result if is_transposed else lax.optimization_barrier(result)


def as_stored(matrix: Array) -> tuple[Array, bool]:
    """The array that a matrix was widened or transposed from, and whether it was transposed."""
    if (narrow := casts.before_widening(matrix)) is not None:
        return as_stored(narrow)
    if (turned := transpose_source(matrix)) is not None:
        source, is_transposed = as_stored(turned)
        return source, not is_transposed
    return matrix, False


@CPU.lowers(aten._int_mm)
def int_mm(x: Array, y: Array) -> Array:
    """An int8 matmul in YNNPACK, which needs at least two rows."""
    rows = jnp.pad(x, [(0, 1), (0, 0)]) if x.shape[0] == 1 else x
    weight, is_transposed = as_stored(y)
    dimensions = ((1,), (int(is_transposed),)), ((), ())
    result = lax.dot_general(lax.optimization_barrier(rows), weight, dimensions, None, np.int32)
    return lax.optimization_barrier(result)[: x.shape[0]]
