"""Embeddings and embedding bags."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    checked_index,
)
from dynamo_xla.lowering.ops.indexing import (
    check_true_size,
    take,
)
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

_SUM, _MEAN, _MAX = range(3)


@lowers(aten.embedding)
def embedding(
    weight: Array,
    indices: Array,
    padding: int = -1,
    scale_by_frequency: bool = False,
    sparse: bool = False,
) -> Array:
    return take(weight, checked_index(indices, weight.shape[0], IndexError), 0)


@padding_rule(aten.embedding)
def embedding_padding(result: Operand, weight: Operand, index: Operand, *_: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        check_true_size(op, index, weight, 0, IndexError)
        return op.plain()

    labels = result.labels()
    operands = {weight: [ORDERED, -1], index: labels[:-1]}
    return PaddingRule(operands, [labels], checked=[index], lower=lower)


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    grad: Array, indices: Array, rows: int, padding: int, scale_by_frequency: bool
) -> Array:
    indices = indices.ravel()
    grad = widen(grad).reshape(indices.size, grad.shape[-1])
    if scale_by_frequency:
        grad /= jnp.zeros(rows, grad.dtype).at[indices].add(1)[indices, None]
    at = jnp.where(indices == padding, rows, indices)
    return jnp.zeros((rows, grad.shape[-1]), grad.dtype).at[at].add(grad, mode="drop")


@padding_rule(aten.embedding_dense_backward)
def embedding_backward_padding(
    result: Operand, grad: Operand, index: Operand, rows: Any, *_: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        op[index] = op[index].masked(None, op.result_size(0).extent)  # the rule drops these
        return op.plain()

    labels = grad.labels()
    return PaddingRule(
        {grad: labels, index: labels[:-1]}, [[ORDERED, -1]], shapes=rows, lower=lower
    )


def _bag_of_each(indices: Array, offsets: Array) -> Array:
    return jnp.searchsorted(offsets, jnp.arange(indices.size), "right") - 1


def _fitted(values: Array, result: int) -> Array:
    """Pad or cut a bookkeeping result to eager's shape.

    Eager sizes its bookkeeping outputs by the kernel that it picks.
    """
    shape = context.result_shape(result)
    if values.ndim != len(shape):
        return jnp.zeros(shape, values.dtype)
    return jnp.pad(values, [(0, 1)] + [(0, 0)] * (values.ndim - 1))[: shape[0]]


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Array, ...]:
    bags, count = len(offsets) - include_last_offset, indices.size
    context.check(offsets[:1] == 0, RuntimeError, "offsets[0] has to be 0")
    context.check(offsets[-1:] <= count, RuntimeError, "offsets[-1] is past the end of the input")
    rows = widen(take(weight, checked_index(indices, weight.shape[0], RuntimeError), 0))
    if sample_weights is not None:
        rows *= widen(sample_weights)[:, None]
    bag = _bag_of_each(indices, offsets)
    slot = jnp.where(indices == padding, bags, bag)
    sizes = jnp.zeros(bags, np.int64).at[slot].add(1, mode="drop")
    pooled, winners = jnp.zeros((bags, weight.shape[1]), rows.dtype), sizes
    if mode == _MAX and count:
        pooled = jnp.full_like(pooled, -np.inf).at[slot].max(rows, mode="drop")
        candidates = jnp.where(rows == pooled[bag], jnp.arange(count)[:, None], count)
        first = jnp.full(pooled.shape, count).at[slot].min(candidates, mode="drop")
        filled = sizes[:, None] > 0
        pooled, winners = (
            jnp.where(filled, pooled, 0),
            jnp.where(filled, take(indices, first, 0), 0),
        )
    else:
        pooled = pooled.at[slot].add(rows, mode="drop")
    if mode == _MEAN:
        pooled /= jnp.maximum(sizes, 1)[:, None].astype(pooled.dtype)
    if mode == _SUM and context.result_example().is_cpu:  # that kernel counts nothing
        sizes = winners = jnp.zeros_like(sizes)
    return pooled, _fitted(bag, 1), _fitted(sizes, 2), _fitted(winners, 3)


@lowers(aten._embedding_bag_backward)
def embedding_bag_backward(
    grad: Array,
    indices: Array,
    offsets: Array,
    offset_to_bag: Array,
    sizes: Array,
    winners: Array,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    padding: int = -1,
) -> Array:
    grad = widen(grad)
    if mode == _MAX:
        grad = jnp.where(sizes[: len(grad), None] > 0, grad, 0)
        columns = jnp.arange(grad.shape[1])
        return jnp.zeros((rows, grad.shape[1]), grad.dtype).at[winners, columns].add(grad)
    bag = _bag_of_each(indices, offsets)
    each = jnp.take(grad, bag, 0, fill_value=0)
    if mode == _MEAN:
        each /= jnp.maximum(take(sizes, bag, 0), 1)[:, None].astype(each.dtype)
    if sample_weights is not None:
        each *= widen(sample_weights)[:, None]
    return embedding_backward(each, indices, rows, padding, scale_by_frequency)


@lowers(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    offset_to_bag: Array,
    mode: int,
    padding: int = -1,
) -> Array:
    each = jnp.take(widen(grad), _bag_of_each(indices, offsets), 0, fill_value=0)
    return jnp.where(indices == padding, 0, jnp.sum(each * widen(take(weight, indices, 0)), -1))
