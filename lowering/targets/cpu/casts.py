"""Conversions as the processor does them for eager."""

import platform

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context, promotion
from dynamo_xla.lowering.promotion import is_exact, is_float, widen
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.workarounds.results import rounded_to_bfloat16

_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_WIDENED_FROM = "widened from"


@CPU.replaces(promotion.convert)
def convert(x: Array, dtype: np.dtype) -> Array:
    if layout.is_channels_last(x):
        result = layout.from_channels_last(convert(layout.moved(x), dtype))
    else:
        result = _converted(x, dtype)
    is_byte = x.dtype in (np.int8, np.uint8) and is_float(dtype) and dtype.itemsize > 1
    if is_byte or (is_float(x.dtype) and x.dtype.itemsize < 4 and dtype == np.float32):
        context.note(result, _WIDENED_FROM, x)
    return result


def before_widening(x: Array) -> Array | None:
    """The narrow array that `x` was widened from, or None."""
    return context.noted(x, _WIDENED_FROM)


def narrowest(x: Array) -> Array:
    """`x` as it was before any widening."""
    narrow = before_widening(x)
    return x if narrow is None else narrowest(narrow)


def _converted(x: Array, dtype: np.dtype) -> Array:
    if _ON_X86 and is_float(x.dtype) and is_exact(dtype) and dtype != np.uint64:
        # XLA saturates. x86 gives the lowest integer for all that is out of range.
        x, wide = widen(x), promotion.integer_on_the_way(dtype)
        smallest = np.iinfo(wide).min
        x = jnp.where(jnp.abs(x) < -float(smallest), x.astype(wide), wide(smallest))
        return lax.convert_element_type(x, dtype)
    if (x.dtype, dtype) == (np.float32, jnp.bfloat16):
        x = rounded_to_bfloat16(x)
    return simplifier.convert(x, dtype)


@CPU.replaces(promotion.accumulator)
def accumulator(dtype: np.dtype) -> np.dtype:
    """Use float64, as eager's CPU kernels do for cumulative results and variances."""
    return dtype if is_exact(dtype) else np.dtype(jnp.promote_types(dtype, np.float64))
