"""Matmuls: plain, batched, with narrow weights, and grouped for experts."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.compat import symints
from dynamo_xla.kernels import block_matmul, grouped_matmul, int4_matmul, isa, matvec
from dynamo_xla.kernels.epilogue import Step
from dynamo_xla.kernels.matmul import Matrix, matmul
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import blocks, int4
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.targets.cpu import channels_last
from dynamo_xla.lowering.targets.cpu.kernels import epilogues, scheduling
from dynamo_xla.lowering.targets.cpu.kernels.epilogues import Steps
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    FLOATS,
    eager_strides,
    is_worth,
    kernel_rule,
    takes,
)
from dynamo_xla.lowering.targets.cpu.matmul import as_stored

_WEIGHT_DTYPES = *FLOATS, np.int8, np.uint8
#: From so many rows on, AMX is far ahead of vector instructions, and only XLA can use it.
_AMX_ROWS = 32
#: Memory bounds a matmul with fewer rows, so it takes about as long as with these.
_MEMORY_ROWS = 8


def _matrix(x: Array, position: int) -> Matrix:
    """An operand as it lies in memory, before any transpose or widening."""
    stored, is_transposed = as_stored(x)
    if stored.dtype not in _WEIGHT_DTYPES or channels_last.is_channels_last(stored):
        return Matrix(x)
    if x.ndim == 3 and stored is x and eager_strides(position)[1] == 1 < eager_strides(position)[2]:
        return Matrix(x.mT, is_transposed=True)  # a transpose that a reshape has hidden
    return Matrix(stored, is_transposed)


def _launch(x: Matrix, y: Matrix, steps: Steps) -> Array | None:
    (*batch, rows, depth), columns, dtype = x.shape, y.shape[-1], context.result_dtype()
    if not is_worth(y.stored.size * max(rows, _MEMORY_ROWS)):
        return None
    if dtype == jnp.bfloat16 and isa.has_amx() and rows >= _AMX_ROWS:
        return None
    x = x._replace(stored=scheduling.after_those_due(x.stored))
    if not batch and y.is_transposed and matvec.suits(rows):
        plain = x.stored.T if x.is_transposed else x.stored
        run = functools.partial(matvec.matvec, plain, y.stored, dtype)
    elif min(rows, columns, depth) > 1:
        run = functools.partial(matmul, x, y, dtype)
    else:
        return None
    if not batch and x.is_transposed and not y.is_transposed:
        return scheduling.due_soon(run(steps))  # a weight's gradient
    return epilogues.launched(run, steps, (*batch, rows, columns))


@kernel_rule(aten.mm.default, aten.bmm.default)
def mm(x: Array, y: Array) -> Array | None:
    return _launch(_matrix(x, 0), _matrix(y, 1), ()) if takes(x, y) else None


@kernel_rule(aten.addmm.default)
def addmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array | None:
    is_plain = all(type(factor) is int and factor == 1 for factor in (beta, alpha))
    if not (is_plain and takes(bias, x, y) and bias.shape == y.shape[1:]):
        return None
    return _launch(_matrix(x, 1), _matrix(y, 2), epilogues.bias_steps(bias))


@kernel_rule(aten._weight_int8pack_mm.default)
def int8_weight_mm(x: Array, weight: Array, scales: Array) -> Array | None:
    if not takes(x, scales):
        return None
    scaling = Step("mul", (scales,), rounds=False)
    return _launch(Matrix(x), Matrix(weight, is_transposed=True), (scaling,))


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


def _takes_groups(x: Array, y: Array, ends: Array | None) -> bool:
    return ends is not None and ends.size > 0 and takes(x, y) and is_worth(x.size * y.shape[-1])


@kernel_rule(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def grouped_mm(
    x: Array, y: Array, ends: Any = None, bias: None = None, out_dtype: Any = None
) -> Array | None:
    if x.ndim == 3 or not _takes_groups(x, y, ends):
        return None
    if y.ndim == 3:
        return grouped_matmul.grouped_matmul(x, _matrix(y, 1), ends, context.result_dtype())
    return grouped_matmul.grouped_outer_matmul(x.T, y, ends, context.result_dtype())


@kernel_rule("transformers.grouped_mm_fallback_backward.default")
def grouped_mm_backward(x: Array, matrices: Array, ends: Array, grad: Array) -> list[Array] | None:
    if not _takes_groups(x, matrices, ends):
        return None
    stored, is_transposed = _matrix(matrices, 1)
    by_rows = grouped_matmul.grouped_matmul(grad, Matrix(stored, not is_transposed), ends, x.dtype)
    if symints.looks_contiguous(context.result_example(1)):
        return [by_rows, grouped_matmul.grouped_outer_matmul(x, grad, ends, x.dtype)]
    return [by_rows, grouped_matmul.grouped_outer_matmul(grad, x, ends, x.dtype).mT]
