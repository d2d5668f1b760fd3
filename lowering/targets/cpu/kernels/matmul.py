"""Matmuls: plain, batched, with narrow weights, and grouped for experts."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels import block_matmul, grouped_matmul, int4_matmul, int8_matvec, matvec, tiles
from dynamo_xla.kernels.epilogue import Step
from dynamo_xla.kernels.matmul import Matrix, TrueSizes, matmul
from dynamo_xla.kernels.operands import Scaling
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import blocks, grouped, int4, quantized, recurrent
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.kernels import epilogues, scheduling
from dynamo_xla.lowering.targets.cpu.kernels.epilogues import Steps
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    FLOATS,
    eager_strides,
    is_worth,
    kernel_block,
    kernel_rule,
    overrides,
    takes,
    true_part,
)
from dynamo_xla.lowering.targets.cpu.matmul import as_stored

_WEIGHT_DTYPES = *FLOATS, np.int8, np.uint8
#: With more rows, YNNPACK's int8 matmul is worth the packing that it does.
_MAX_INT8_ROWS = 32
#: Memory bounds a matmul with fewer rows, so it takes about as long as with these.
_MEMORY_ROWS = 8
_DEQUANTIZED_FROM = "dequantized from"


def _matrix(x: Array, position: int | None = None) -> Matrix:
    """An operand as it lies in memory, before any transpose or widening."""
    stored, is_transposed = as_stored(x)
    if stored.dtype not in _WEIGHT_DTYPES or layout.is_channels_last(stored):
        return Matrix(x)
    if x.ndim == 3 and stored is x and position is not None:
        _, row_stride, column_stride = eager_strides(position)
        if row_stride == 1 < column_stride:  # a transpose that a reshape has hidden
            return Matrix(x.mT, is_transposed=True)
    return Matrix(stored, is_transposed)


def _operands(x: Array, y: Array, position: int) -> tuple[Matrix, Matrix, TrueSizes]:
    """`position` is that of `x` among the op's arguments."""
    right = _matrix(y, position + 1)
    if right.is_transposed and (integers := context.noted(right.stored, _DEQUANTIZED_FROM)):
        right = integers
    parts = [true_part(position, dim) for dim in (-2, -1)]
    batch, columns = true_part(position, *range(x.ndim - 2)), true_part(position + 1, -1)
    return _matrix(x, position), right, TrueSizes(batch, parts[0], columns, parts[1])


def _launch(x: Matrix, y: Matrix, true: TrueSizes, steps: Steps) -> Array | None:
    (*batch, rows, depth), columns, dtype = x.shape, y.shape[-1], context.result_dtype()
    is_matvec = not batch and y.is_transposed and matvec.suits(rows)
    # XLA would widen a narrow weight in memory, which costs more than empty lanes.
    fills_tiles = min(columns, depth) > 1 and (rows > 1 or y.stored.dtype != np.float32)
    if not (is_worth(y.stored.size * max(rows, _MEMORY_ROWS)) and (is_matvec or fills_tiles)):
        return None
    x = x._replace(stored=scheduling.after_those_due(x.stored))
    run = functools.partial(matmul, x, y, dtype, true=true)
    if is_matvec:
        plain = x.stored.T if x.is_transposed else x.stored
        run = functools.partial(matvec.matvec, plain, y.stored, dtype, scaling=y.scaling)
    if not batch and x.is_transposed and not y.is_transposed:
        return scheduling.due_soon(run(steps))  # a weight's gradient
    return epilogues.launched(run, steps, (*batch, rows, columns))


@kernel_rule(aten.mm.default, aten.bmm.default)
def mm(x: Array, y: Array) -> Array | None:
    return _launch(*_operands(x, y, 0), ()) if takes(x, y) else None


@kernel_rule(aten.addmm.default)
def addmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array | None:
    is_plain = all(type(factor) is int and factor == 1 for factor in (beta, alpha))
    if not (is_plain and takes(bias, x, y) and bias.shape == y.shape[1:]):
        return None
    return _launch(*_operands(x, y, 1), epilogues.bias_steps(bias))


@kernel_rule(aten._weight_int8pack_mm.default)
def int8_weight_mm(x: Array, weight: Array, scales: Array) -> Array | None:
    if not takes(x, scales):
        return None
    scaling = Step("mul", (scales,), rounds=False)
    true = TrueSizes(rows=true_part(0, 0))
    return _launch(Matrix(x), Matrix(weight, is_transposed=True), true, (scaling,))


@kernel_rule(aten._int_mm.default)
def int_mm(x: Array, y: Array) -> Array | None:
    weight, is_transposed = as_stored(y)
    fits = is_transposed and len(x) <= _MAX_INT8_ROWS and x.shape[1] % 4 == 0
    if not (fits and x.dtype == y.dtype == np.int8 and is_worth(y.size * _MEMORY_ROWS)):
        return None
    return int8_matvec.int8_matvec(x, weight)


@overrides(quantized.dequantized)
def dequantized(x: Array, scales: Array, zeros: Array, group_size: int = 0) -> Array:
    """Note a matrix's integers, so that a matmul can read those. The result is then dead code."""
    result = context.portable_form(quantized.dequantized)(x, scales, zeros, group_size)
    if x.ndim != 2 or not x.size or x.dtype not in (np.int8, np.uint8):
        return result
    size = group_size or x.shape[1]
    groups, factors = x.shape[1] // size, (scales, zeros)
    # In narrower types eager would round or wrap on the way.
    is_wide = result.dtype == np.float32 and all(each.dtype.itemsize >= 4 for each in factors)
    is_by_group = all(each.shape[-1:] in ((), (1,)) for each in factors)
    if is_wide and is_by_group and (groups == 1 or size % tiles.LINE == 0):
        columns = (jnp.broadcast_to(each, (len(x) * groups, 1)) for each in factors)
        scales, zeros = (each.reshape(len(x), groups).astype(np.float32) for each in columns)
        scaling = Scaling(scales, zeros, groups, size)
        context.note(result, _DEQUANTIZED_FROM, Matrix(x, True, scaling))
    return result


@kernel_rule(aten._weight_int4pack_mm_for_cpu.default)
def int4_weight_mm(
    x: Array, packed: Array, group_size: int, scales_and_zeros: Array
) -> Array | None:
    (rows, depth), outputs, block = x.shape, len(packed), int4.vector_block_size()
    if not (block and takes(x, scales_and_zeros) and packed.dtype == np.uint8):
        return None
    is_whole = not (outputs % block or depth % group_size or int4_matmul.PANEL_DEPTH % group_size)
    if not is_whole or len(scales_and_zeros) != depth // group_size:
        return None
    run = functools.partial(int4_matmul.int4_matmul, x, packed, scales_and_zeros, block, x.dtype)
    return epilogues.launched(run, (), (rows, outputs))


@kernel_rule(blocks.block_linear)
def block_linear(
    x: Array, weight: Array, bias: Array | None, name: str, outputs: int
) -> Array | None:
    if not takes(x, bias):
        return None
    rows = x.reshape(-1, x.shape[-1])
    run = functools.partial(block_matmul.block_matmul, rows, weight, name, outputs, x.dtype)
    return epilogues.launched(run, epilogues.bias_steps(bias), (*x.shape[:-1], outputs))


@kernel_block(recurrent.matmul)
def recurrent_matmul(x: Array, y: Array) -> Array | None:
    if not (takes(x, y) and min(*x.shape, y.shape[1]) > 1 and is_worth(len(x) * y.size)):
        return None
    return matmul(Matrix(x), Matrix(y), x.dtype)


@kernel_block(recurrent.linear)
def recurrent_linear(weight: Array, rows: int) -> Callable[[Array], Array] | None:
    if not (takes(weight) and min(rows, *weight.shape) > 1 and is_worth(rows * weight.size)):
        return None
    stored = layout.materialize(weight)
    if matvec.suits(rows):
        return lambda x: matvec.matvec(x, stored, x.dtype)
    return lambda x: matmul(Matrix(x), Matrix(stored, is_transposed=True), x.dtype)


@kernel_block(grouped.ragged_matmul)
def ragged_matmul(rows: Array, matrices: Array, ends: Array) -> Array | None:
    if not (takes(rows, matrices) and ends.size):
        return None
    return grouped_matmul.grouped_matmul(rows, _matrix(matrices), ends, rows.dtype)


@kernel_block(grouped.ragged_outer_matmul)
def ragged_outer_matmul(left: Array, right: Array, ends: Array) -> Array | None:
    if not (takes(left, right) and ends.size):
        return None
    return grouped_matmul.grouped_outer_matmul(left, right, ends, left.dtype)
