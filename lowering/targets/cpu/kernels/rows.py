"""Norms and softmax, and their gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import layer_norm as norm_kernel
from dynamo_xla.kernels import moments as moments_kernel
from dynamo_xla.kernels import softmax as softmax_kernel
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.targets.cpu import casts
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    is_large,
    is_top_level,
    kernel_rule,
    overrides,
    takes,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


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
    y, *statistics = norm_kernel.layer_norm(x, math.prod(shape), weight, bias, eps)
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
        grad, x, math.prod(shape), mean, inverse_std, weight
    )
    grads = out, *(each.reshape(shape) for each in sums)
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)]


@overrides(normalization.moments)
def moments(x: Array, axes: tuple[int, ...], valid: Array | None = None) -> tuple[Array, ...]:
    narrow = casts.before_widening(x)
    stored, own = x if narrow is None else narrow, [a for a in axes if x.shape[a] > 1]
    if valid is None and is_top_level() and takes(x, stored) and is_large(x) and own:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        before, between, after = shape[: min(own)], shape[min(own) : max(own)], shape[max(own) :]
        count, columns = math.prod(x.shape[axis] for axis in own), math.prod(after)
        if math.prod(between) == 1:
            found = (
                moments_kernel.row_moments(stored, count)
                if columns == 1
                else moments_kernel.column_moments(
                    stored.reshape(math.prod(before), count, columns)
                )
            )
            return tuple(each.reshape(shape) for each in found)
    return CPU.replacements[normalization.moments](x, axes, valid)


def _is_along_rows(x: Array, dim: int) -> bool:
    return takes(x) and is_large(x) and dim % x.ndim == x.ndim - 1


def _softmax(kind: str, x: Array, dim: int, option: Any = None) -> Array | None:
    if not _is_along_rows(x, dim) or x.dtype != context.result_dtype():
        return None
    return softmax_kernel.softmax(x, kind, x.dtype)


def _softmax_backward(kind: str, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array | None:
    if not (takes(grad) and _is_along_rows(y, dim)):
        return None
    return softmax_kernel.softmax_backward(grad, y, kind, context.result_dtype())


for _op, _rule, _kind in (
    (aten._softmax.default, _softmax, softmax_kernel.PLAIN),
    (aten._safe_softmax.default, _softmax, softmax_kernel.SAFE),
    (aten._log_softmax.default, _softmax, softmax_kernel.LOG),
    (aten._softmax_backward_data.default, _softmax_backward, softmax_kernel.PLAIN),
    (aten._log_softmax_backward_data.default, _softmax_backward, softmax_kernel.LOG),
):
    kernel_rule(_op)(functools.partial(_rule, _kind))
