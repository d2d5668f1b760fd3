"""Norms and softmax, and their gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels import layer_norm as norm_kernel
from dynamo_xla.kernels import moments as moments_kernel
from dynamo_xla.kernels import softmax as softmax_kernel
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    is_along_rows,
    is_large,
    kernel_block,
    kernel_rule,
    stored,
    takes,
    true_part,
)


@kernel_rule(aten.native_layer_norm.default)
def layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Array | None,
    bias: Array | None,
    eps: Any,
    *,
    valid: Array | None = None,
) -> list[Array] | None:
    if valid is not None or not (takes(x, weight, bias) and is_large(x)):
        return None
    eps = eps if isinstance(eps, float) else cast(eps, np.float32)
    true = true_part(0, *range(x.ndim - len(shape)))
    y, *statistics = norm_kernel.layer_norm(x, math.prod(shape), weight, bias, eps, true)
    return [y, *(each.reshape(*x.shape[: -len(shape)], *[1] * len(shape)) for each in statistics)]


@kernel_rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    inverse_std: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
    *,
    valid: Array | None = None,
) -> list[Array | None] | None:
    if valid is not None or not (takes(grad, x, mean, inverse_std, weight) and is_large(x)):
        return None
    out, *sums = norm_kernel.layer_norm_backward(
        grad,
        x,
        math.prod(shape),
        mean,
        inverse_std,
        weight,
        true_part(0, *range(x.ndim - len(shape))),
    )
    grads = out, *(each.reshape(shape) for each in sums)
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)]


def _around_last_axes(x: Array, axes: tuple[int, ...]) -> tuple[tuple[int, ...], list[int]]:
    """`x` as [before, last run of `axes`, after], and its shape once that run is reduced."""
    first = last = max(axes)
    while first - 1 in axes:
        first -= 1
    parts = x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :]
    return tuple(map(math.prod, parts)), [*parts[0], *[1] * len(parts[1]), *parts[2]]


@kernel_block(normalization.moments)
def moments(x: Array, axes: tuple[int, ...], valid: Array | None = None) -> Any:
    if valid is not None or not (takes(x) and is_large(x) and axes):
        return None
    view, shape = _around_last_axes(x, axes)
    found = (
        moments_kernel.row_moments(stored(x), view[1])
        if view[2] == 1
        else moments_kernel.column_moments(stored(x).reshape(view))
    )
    means, variances = (each.reshape(shape) for each in found)
    if all(shape[axis] == 1 for axis in axes):
        return means, variances
    mean, between = context.portable_form(normalization.moments)(means, axes)
    return mean, between + variances.mean(axes, keepdims=True)


@kernel_block(normalization.gradient_sums)
def gradient_sums(
    grad: Array, x: Array, mean: Array, axes: tuple[int, ...], valid: Array | None
) -> list[Array] | None:
    if valid is not None or not (takes(grad, x, mean) and is_large(x)):
        return None
    view, shape = _around_last_axes(x, axes)
    means = jnp.broadcast_to(mean, shape).reshape(view[::2])
    sums = moments_kernel.gradient_sums(stored(grad).reshape(view), stored(x).reshape(view), means)
    return [each.reshape(shape).sum(axes) for each in sums]


def _softmax(kind: str, x: Array, dim: int, option: Any = None) -> Array | None:
    if not is_along_rows(x, dim) or x.dtype != context.result_dtype():
        return None
    return softmax_kernel.softmax(x, kind, x.dtype, true_part(0, *range(x.ndim - 1)))


def _softmax_backward(kind: str, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array | None:
    if not (takes(grad) and is_along_rows(y, dim)):
        return None
    true = true_part(0, *range(y.ndim - 1))
    return softmax_kernel.softmax_backward(grad, y, kind, context.result_dtype(), true)


for _op, _rule, _kind in (
    (aten._softmax.default, _softmax, softmax_kernel.PLAIN),
    (aten._safe_softmax.default, _softmax, softmax_kernel.SAFE),
    (aten._log_softmax.default, _softmax, softmax_kernel.LOG),
    (aten._softmax_backward_data.default, _softmax_backward, softmax_kernel.PLAIN),
    (aten._log_softmax_backward_data.default, _softmax_backward, softmax_kernel.LOG),
):
    kernel_rule(_op)(functools.partial(_rule, _kind))
