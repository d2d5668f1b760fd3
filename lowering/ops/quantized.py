"""The `quantized_decomposed` ops, which PT2E quantisation puts around float ops."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import along
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    Operand,
    PaddingRule,
    broadcasting,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, is_float, widen
from dynamo_xla.lowering.registry import decomposes_by_name, lowers_by_name


def _named(*overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}{'.default' * ('.' not in name)}" for name in overloads]


def _per_tensor(op: str) -> list[str]:
    return _named(op, f"{op}.tensor", f"{op}.tensor2")


@context.building_block
def dequantized(x: Array, scales: Array, zeros: Array, group_size: int = 0) -> Array:
    """`(x - zeros) * scales`. With a `group_size`, both are columns with a row for each group."""
    groups = x.reshape(-1, group_size) if group_size else x
    floats = [each.dtype for each in (x, zeros) if is_float(each.dtype)]
    between = floats[0] if floats else jnp.promote_types(x.dtype, zeros.dtype)
    shifted = cast(groups, between) - cast(zeros, between)
    dtype = jnp.promote_types(between, scales.dtype) if floats else scales.dtype
    product = widen(cast(shifted, dtype)) * widen(cast(scales, dtype))
    return cast(cast(product, dtype).reshape(x.shape), context.result_dtype())


@lowers_by_name(*_per_tensor("dequantize_per_tensor"))
def dequantize_per_tensor(
    x: Array, scale: Any, zero: Any, low: Any, high: Any, dtype: Any, *, out_dtype: Any = None
) -> Array:
    result = context.result_dtype()
    zero = cast(zero, result).reshape(())
    return dequantized(x, cast(scale, jnp.promote_types(result, np.float32)).reshape(()), zero)


@padding_rule(*_per_tensor("dequantize_per_tensor"))
def per_tensor_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    return broadcasting(result, x)


def _or_none(zeros: Array | None, shape: Any) -> Array:
    return jnp.zeros((), np.int32) if zeros is None else zeros.reshape(shape)


@lowers_by_name(*_named("dequantize_per_channel"))
def dequantize_per_channel(
    x: Array,
    scales: Array,
    zeros: Array | None,
    axis: int,
    low: int,
    high: int,
    dtype: Any,
    *,
    out_dtype: Any = None,
) -> Array:
    scales = along(scales, axis % x.ndim, x.ndim)
    return dequantized(x, scales, _or_none(zeros, scales.shape))


@padding_rule(*_named("dequantize_per_channel"))
def per_channel_padding(
    result: Operand, x: Operand, scales: Any, zeros: Any, axis: int, *_: Any
) -> PaddingRule:
    labels = x.labels([axis], EXACT)
    return PaddingRule({x: labels}, [labels])


@lowers_by_name(*_named("dequantize_per_channel_group"))
def dequantize_per_channel_group(
    x: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    dtype: Any,
    group_size: int,
    output_dtype: Any,
) -> Array:
    size = min(group_size, x.shape[-1])
    return dequantized(x, scales.reshape(-1, 1), _or_none(zeros, (-1, 1)), size)


@decomposes_by_name(*_named("dequantize_per_token"))
def dequantize_per_token(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any, output_dtype: Any
) -> Tensor:
    return ((x - zeros) * scales).to(output_dtype)


def _number(value: Any) -> Any:
    """A tensor of one element takes part in promotion as the number that eager reads from it."""
    return value.reshape(()) if isinstance(value, Tensor) else value


@decomposes_by_name(*_per_tensor("quantize_per_tensor"))
def quantize_per_tensor(
    x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: Any
) -> Tensor:
    scale = _number(scale).double() if isinstance(scale, Tensor) else scale
    shifted = (x.float() * (1 / scale)).float().round() + _number(zero)
    return shifted.clamp(_number(low), _number(high)).to(dtype)


@decomposes_by_name(*_named("quantize_per_channel"))
def quantize_per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, dtype: Any
) -> Tensor:
    shape = -1, *[1] * (x.dim() - 1 - axis % x.dim())
    shifted = (x.float() * (1 / scales.reshape(shape))).round() + zeros.reshape(shape)
    return shifted.clamp(low, high).to(dtype)


@decomposes_by_name(*_named("quantize_per_token"))
def quantize_per_token(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any
) -> Tensor:
    scaled = x * (1 / scales)
    # This keeps the product from a fused multiply-add, which would round a tie the other way.
    largest = torch.finfo(scaled.dtype).max
    return (scaled.clamp(-largest, largest) + zeros).round().clamp(low, high).to(dtype)


def _require_numbers(x: Tensor) -> None:
    torch.ops.aten._assert_async.msg(~x.isnan().any(), "the tensor to quantise contains NaN")


@decomposes_by_name(*_named("quantize_per_channel_group"))
def quantize_per_channel_group(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any, group_size: int
) -> Tensor:
    _require_numbers(x)
    groups, columns = x.reshape(-1, min(group_size, x.shape[-1])), (-1, 1)
    factors = scales.reshape(columns), zeros.reshape(columns)
    return quantize_per_token(groups, *factors, low, high, dtype).reshape(x.shape)


def _range_with_zero(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)


def _choose_qparams(
    is_symmetric: bool, x: Tensor, low: int, high: int, eps: float, dtype: Any
) -> tuple[Tensor, Tensor]:
    _require_numbers(x)
    least, most = _range_with_zero(x.flatten())
    scale = (
        torch.maximum(-least, most) / ((high - low) / 2)
        if is_symmetric
        else (most - least) / (high - low)
    )
    scale = scale.float().clamp(min=eps)
    zero = torch.full_like(scale, 128 * (dtype == torch.uint8))
    zero = zero if is_symmetric else (low - (least / scale).round()).clamp(low, high)
    return scale.double(), zero.long()


decomposes_by_name(*_named("choose_qparams.tensor"))(functools.partial(_choose_qparams, False))
decomposes_by_name(*_named("choose_qparams_symmetric.tensor"))(
    functools.partial(_choose_qparams, True)
)


@decomposes_by_name(*_named("choose_qparams_per_token_asymmetric"))
def choose_qparams_per_token_asymmetric(x: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    (least, most), limits = _range_with_zero(x), torch.iinfo(torch.int8)
    scale = ((most - least) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    least, most = least / scale, most / scale
    is_top_heavy = (limits.min + least) + (limits.max + most) > 0
    zero = torch.where(is_top_heavy, limits.min - least, limits.max - most)
    return scale.double(), zero.clamp(limits.min, limits.max).round().long()
