"""Matrix products, attention, recurrent layers and linear algebra."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering.ops import recurrent
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.padded.arrays import validity_of
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    leaves,
    treats,
)

_SUMMED = "summed"


@treats(aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def matmul(result: Operand, x: Operand, y: Operand, *_: Any) -> Treatment:
    """Both factors are masked, as zero times NaN is NaN."""
    labels = result.labels()
    batch = labels[: x.rank - 2] if x.rank > 2 else []
    left = [*labels[: x.rank - 1], _SUMMED]
    right = [*batch, _SUMMED, *labels[x.rank - 1 :]]
    return Treatment({x: left, y: right}, [labels], mixed=[_SUMMED])


@treats(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(result: Operand, bias: Operand, x: Operand, y: Operand, *_: Any) -> Treatment:
    operands = {bias: bias.labels(), **matmul(result, x, y).operands}
    return Treatment(operands, [result.labels()], mixed=[_SUMMED])


@treats(aten.addbmm)
def addbmm(result: Operand, bias: Operand, x: Operand, y: Operand, *_: Any) -> Treatment:
    operands = {bias: bias.labels(), x: ["batch", -2, _SUMMED], y: ["batch", _SUMMED, -1]}
    return Treatment(operands, [result.labels()], mixed=["batch", _SUMMED])


@treats(aten._scaled_mm.default)
def scaled_mm(result: Operand, x: Operand, y: Operand, *rest: Any) -> Treatment:
    operands = {each: each.labels() for each in leaves(rest, Operand)}
    return Treatment({**operands, **matmul(result, x, y).operands}, [[-2, -1]], mixed=[_SUMMED])


@treats(aten._weight_int8pack_mm)
def int8_weight_mm(result: Operand, x: Operand, *_: Any) -> Treatment:
    return Treatment({x: ["row"]}, [["row"]])


@treats(aten._trilinear)
def trilinear(result: Operand, *arguments: Any) -> Treatment:
    factors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    dims = range(factors[0].rank + len(missing[0]))
    operands = {x: [d for d in dims if d not in m] for x, m in zip(factors, missing, strict=True)}
    return Treatment(operands, [[d for d in dims if d not in summed]], mixed=summed)


@treats(aten._grouped_mm, "transformers.grouped_mm_fallback.default")
def grouped_mm(
    result: Operand, x: Operand, y: Operand, ends: Operand | None = None, *_: Any
) -> Treatment | None:
    if ends is None:
        return matmul(result, x, y)
    if y.rank == 3:
        return Treatment({x: [ORDERED]}, [[ORDERED]])
    if x.rank == 3:
        return Treatment({y: [EXACT, ORDERED]}, [[EXACT, ORDERED]])
    return Treatment({x: [EXACT, ORDERED], y: [ORDERED]}, [[]], mixed=[ORDERED])


@treats("transformers.grouped_mm_fallback_backward.default")
def grouped_mm_backward(
    result: Operand, x: Operand, matrices: Operand, ends: Operand, grad: Operand
) -> Treatment:
    return Treatment({x: [ORDERED], grad: [ORDERED]}, [[ORDERED], []], mixed=[ORDERED])


@treats(aten._cdist_forward)
def cdist(result: Operand, x: Operand, y: Operand, *_: Any) -> Treatment:
    operands = {x: [*x.labels()[:-1], _SUMMED], y: [*y.labels()[:-2], -1, _SUMMED]}
    return Treatment(operands, [result.labels()], mixed=[_SUMMED])


def _attention_labels(is_causal: bool, mask: Operand | None) -> tuple[Any, Any, Any]:
    """Of the queries, of the keys, and of the mask."""
    query, key = (ORDERED, ORDERED) if is_causal else ("query", "key")
    scores = ["batch", EXACT, query, key]
    return ["batch", EXACT, query], ["batch", EXACT, key], scores[4 - mask.rank :] if mask else []


def _equal_lengths(query: Operand, key: Operand, value: Operand, mask: Operand | None) -> list[Any]:
    queries, keys, values = (x.example.shape[2] for x in (query, key, value))
    masked = [*zip(reversed(mask.example.shape), (keys, queries), strict=False)] if mask else []
    return [(values, keys), *masked]


def hiding_junk_keys(
    op: Lowering, query: Operand, keys: Sequence[Operand], is_causal: bool, mask: Array | None
) -> Array | None:
    """Clears the junk in the keys and values, and returns a mask that hides it."""
    for each in keys:
        op[each] = op[each].masked([2], 0)
    axis = op[keys[0]].axes[2]
    is_true = validity_of([axis], [0])
    if is_true is None or (is_causal and mask is None and axis == op[query].axes[2]):
        return mask
    mask = jnp.zeros((1, 1), op[query].array.dtype) if mask is None else mask
    return jnp.where(is_true, mask, -np.inf)


@treats(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    result: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float,
    is_causal: bool,
    mask: Operand | None,
    scale: Any,
) -> Treatment:
    def lower(op: Lowering) -> Any:
        given = op[mask].array if mask else None
        return op.plain(attn_mask=hiding_junk_keys(op, query, [key, value], is_causal, given))

    queries, keys, scores = _attention_labels(is_causal, mask)
    operands = {query: queries, key: keys, value: keys, mask: scores}
    return Treatment(
        operands, [queries], equal=_equal_lengths(query, key, value, mask), lower=lower
    )


@treats(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    result: Operand,
    grad: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    out: Operand,
    logsumexp: Operand,
    dropout_p: float,
    is_causal: bool,
    mask: Operand | None,
    scale: Any,
) -> Treatment:
    def lower(op: Lowering) -> Any:
        for each in (grad, query, out, logsumexp):
            op[each] = op[each].masked([2], 0)
        given = op[mask].masked([-2], 0) if mask else None
        return op.plain(attn_mask=hiding_junk_keys(op, query, [key, value], is_causal, given))

    queries, keys, scores = _attention_labels(is_causal, mask)
    operands = dict.fromkeys([grad, query, out, logsumexp], queries)
    return Treatment(
        {**operands, key: keys, value: keys, mask: scores},
        [queries, keys],
        equal=_equal_lengths(query, key, value, mask),
        lower=lower,
    )


def _recurrent_labels(sequence: Operand, *states: Operand) -> dict[Operand, Any]:
    return {sequence: [ORDERED, "batch"]} | {state: ["batch"] for state in states[:2]}


_RECURRENT_RESULTS: tuple[list[str], ...] = [ORDERED, "batch"], ["batch"], ["batch"], []


@treats(recurrent.recurrence)
def recurrence(result: Operand, kind: str, reverse: bool, operands: Sequence[Operand]) -> Treatment:
    def lower(op: Lowering) -> Any:
        steps = op[operands[0]].size(0).true
        return recurrent.scanned(kind, reverse, [op[x].array for x in operands], steps)

    return Treatment(_recurrent_labels(*operands), _RECURRENT_RESULTS, lower=lower)


@treats(recurrent.recurrence_backward)
def recurrence_backward(
    result: Operand, kind: str, reverse: bool, operands: Sequence[Operand], grads: Sequence[Operand]
) -> Treatment:
    def lower(op: Lowering) -> Any:
        given, pulled = ([op[x].array for x in each] for each in (operands, grads))
        steps = op[operands[0]].size(0).true
        return recurrent.scanned_backward(kind, reverse, given, pulled, steps)

    labels = _recurrent_labels(*operands) | _recurrent_labels(*grads)
    return Treatment(labels, _RECURRENT_RESULTS, mixed=[ORDERED, "batch"], lower=lower)


@treats(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def fft(result: Operand, x: Operand, dims: Sequence[int], *_: Any) -> Treatment:
    return Treatment({x: x.labels(dims)}, [x.labels(dims)])


@treats(
    *(aten.linalg_cholesky_ex, aten.cholesky, aten.cholesky_inverse, aten.linalg_inv_ex),
    *(aten._linalg_det, aten._linalg_slogdet, aten._linalg_eigh, aten._linalg_svd),
    *(aten.linalg_qr, aten.linalg_lu, aten.linalg_lu_factor_ex, aten.linalg_matrix_exp),
)
def of_each_matrix(result: Operand, x: Operand, *_: Any) -> Treatment:
    """Junk matrices are copies of true ones, since LAPACK may take long over others."""
    batch = range(x.rank - 2)
    return Treatment({x: batch}, [batch], checked=[x])


@treats(aten._linalg_check_errors)
def linalg_check_errors(result: Operand, info: Operand, *_: Any) -> Treatment:
    return Treatment({info: info.labels()}, [[]], checked=[info])
