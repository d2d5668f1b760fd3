"""The losses that take class labels, and distances. Other losses use torch's decompositions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from dynamo_xla.compat import operators
from dynamo_xla.lowering.ops.common import (
    aten,
    checked_index,
)
from dynamo_xla.lowering.ops.indexing import gather_in_bounds, take
from dynamo_xla.lowering.ops.matmul import CONTRACTED
from dynamo_xla.lowering.ops.reductions import vector_norm
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import decomposes, lowers

_NONE, _MEAN, _SUM = range(3)


def _label_weights(x: Array, labels: Array, weight: Array | None, counted: Array) -> Array:
    dtype = widen(x).dtype
    return jnp.where(counted, 1 if weight is None else take(weight, labels, 0), 0).astype(dtype)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    axis = min(x.ndim - 1, 1)
    target = target if axis else target.reshape(())
    counted = target.astype(np.int64) != ignore_index
    labels = checked_index(jnp.where(counted, target, 0), x.shape[axis], IndexError, "Target")
    weights = _label_weights(x, labels, weight, counted)
    scores = gather_in_bounds(x, axis, jnp.expand_dims(labels, axis)).squeeze(axis)
    losses = jnp.where(counted, -widen(scores) * weights, 0)
    if reduction == _NONE and axis:
        return losses, jnp.zeros((), x.dtype)
    total = jnp.sum(weights)
    return jnp.sum(losses) / (total if reduction == _MEAN else 1), total


def _loss_labels(x: Operand) -> tuple[list[Any], list[Any]]:
    """The padding labels of the scores and of the targets."""
    labels = x.labels([min(x.rank - 1, 1)], ORDERED)
    return labels, [label for label in labels if label != ORDERED]


@padding_rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss_padding(
    result: Operand, x: Operand, target: Operand, weight: Any, reduction: int, ignored: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        op[target] = cast(op[target].array, np.int64)
        op[target] = op[target].masked(None, op.true(ignored))
        if (classes := op[x].size(min(x.rank - 1, 1))).is_padded:
            counted = jnp.where(op[target].array == op.true(ignored), 0, op[target].array)
            checked_index(counted, classes.true, IndexError, "Target")
        return op.plain()

    scores, targets = _loss_labels(x)
    operands = {x: scores, target: targets, weight: [ORDERED]}
    return PaddingRule(operands, [targets], checked=(), values=ignored, lower=lower)


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total: Array,
) -> Array:
    axis = min(x.ndim - 1, 1)
    target = (target if axis else target.reshape(())).astype(np.int64)
    counted = target != ignore_index
    grad = widen(grad) / widen(total) if reduction == _MEAN else widen(grad)
    each = jnp.where(counted, -grad * _label_weights(x, target, weight, counted), 0)
    chosen = lax.broadcasted_iota(np.int64, x.shape, axis) == jnp.expand_dims(target, axis)
    return jnp.where(chosen, jnp.expand_dims(each, axis), 0)


@padding_rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward_padding(
    result: Operand, grad: Operand, x: Operand, target: Operand, weight: Any, *rest: Any
) -> PaddingRule:
    scores, targets = _loss_labels(x)
    operands = {grad: targets, x: scores, target: targets, weight: [ORDERED]}
    return PaddingRule(operands, [scores], values=rest[1])


@decomposes(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    for name, values in (("input", x), ("target", target)):
        in_range = ((values >= 0) & (values <= 1)).all()
        torch.ops.aten._assert_async.msg(
            in_range, f"all elements of {name} should be between 0 and 1"
        )
    unchecked: Any = operators.torch_decomposition(torch.ops.aten.binary_cross_entropy.default)
    return unchecked(x, target, weight, reduction)


@lowers(aten._cdist_forward)
def cdist(x: Array, y: Array, p: float, compute_mode: int | None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@padding_rule(aten._cdist_forward)
def cdist_padding(result: Operand, x: Operand, y: Operand, *_: Any) -> PaddingRule:
    operands = {x: [*x.labels()[:-1], CONTRACTED], y: [*y.labels()[:-2], -1, CONTRACTED]}
    return PaddingRule(operands, [result.labels()], reduced=[CONTRACTED])


def _distance_slope(gaps: Array, distances: Array, p: float) -> Array:
    """The derivative of a p-norm, zero where it has none."""
    size, distances = jnp.abs(gaps), distances[..., None]
    if p == 0:
        return jnp.zeros_like(gaps)
    slope = size == distances if p == np.inf else (size / distances) ** (p - 1)
    return jnp.where((gaps == 0) | (distances == 0), 0, jnp.sign(gaps) * slope)


@lowers(aten._cdist_backward)
def cdist_backward(grad: Array, x: Array, y: Array, p: float, distances: Array) -> Array:
    gaps = x[..., :, None, :] - y[..., None, :, :]
    return jnp.sum(grad[..., None] * _distance_slope(gaps, distances, p), -2)


def _pair_gaps(x: Array) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return x[first] - x[second]


@lowers(aten._pdist_forward)
def pdist(x: Array, p: float = 2) -> Array:
    return vector_norm(_pair_gaps(x), p, -1)


@lowers(aten._pdist_backward)
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array:
    gaps, pull_back = jax.vjp(_pair_gaps, x)
    return pull_back(grad[:, None] * _distance_slope(gaps, distances, p))[0]
