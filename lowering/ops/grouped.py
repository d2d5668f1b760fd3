"""Grouped matmuls of uneven size, as mixtures of experts have them.

`ends` holds where each group ends. Rows past the last group give zeros.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    permuted,
)
from dynamo_xla.lowering.ops.matmul import matmul, matmul_padding, operand
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    ORDERED,
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import widened
from dynamo_xla.lowering.registry import lowers, lowers_by_name

_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def _sizes(ends: Array) -> Array:
    return jnp.diff(ends, prepend=0).astype(np.int32)


def _swapped(x: Array) -> Array:
    return permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@context.building_block
def ragged_matmul(rows: Array, matrices: Array, ends: Array) -> Array:
    return lax.ragged_dot(operand(rows), operand(matrices), _sizes(ends), None, widened(rows.dtype))


@context.building_block
def ragged_outer_matmul(left: Array, right: Array, ends: Array) -> Array:
    """`left[group].T @ right[group]`, for each group of rows."""
    return lax.ragged_dot_general(
        operand(left), operand(right), _sizes(ends), _OVER_ROWS, None, widened(left.dtype)
    )


@lowers(aten._grouped_mm)
@lowers_by_name("transformers.grouped_mm_fallback.default")
def grouped_mm(
    x: Array, y: Array, ends: Array | None = None, bias: None = None, out_dtype: Any = None
) -> Array:
    if ends is None:
        return matmul(x, y)
    if y.ndim == 3:
        return ragged_matmul(x, y, ends)
    if x.ndim == 3:
        return ragged_matmul(y.T, _swapped(x), ends).T
    return ragged_outer_matmul(x.T, y, ends)


@padding_rule(aten._grouped_mm, "transformers.grouped_mm_fallback.default")
def grouped_mm_padding(
    result: Operand, x: Operand, y: Operand, ends: Operand | None = None, *_: Any
) -> PaddingRule | None:
    if ends is None:
        return matmul_padding(result, x, y)
    if y.rank == 3:
        return PaddingRule({x: [ORDERED]}, [[ORDERED]])
    if x.rank == 3:
        return PaddingRule({y: [EXACT, ORDERED]}, [[EXACT, ORDERED]])
    return PaddingRule({x: [EXACT, ORDERED], y: [ORDERED]}, [[]], reduced=[ORDERED])


@lowers_by_name("transformers.grouped_mm_fallback_backward.default")
def grouped_mm_backward(x: Array, matrices: Array, ends: Array, grad: Array) -> list[Array]:
    by_rows = ragged_matmul(grad, _swapped(matrices), ends)
    # In the order that it is stored.
    is_transposed = not symints.looks_contiguous(context.result_example(1))
    by_matrices = ragged_outer_matmul(*((grad, x) if is_transposed else (x, grad)), ends)
    # An optimizer can then write over the matrices, which have been read for the last time.
    by_rows, by_matrices = lax.optimization_barrier((by_rows, by_matrices))
    return [by_rows, by_matrices.mT if is_transposed else by_matrices]


@padding_rule("transformers.grouped_mm_fallback_backward.default")
def grouped_mm_backward_padding(
    result: Operand, x: Operand, matrices: Operand, ends: Operand, grad: Operand
) -> PaddingRule:
    return PaddingRule({x: [ORDERED], grad: [ORDERED]}, [[ORDERED], []], reduced=[ORDERED])
