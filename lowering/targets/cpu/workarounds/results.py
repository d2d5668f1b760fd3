"""One function for each wrong result of XLA:CPU's kernels. Those of its simplifier are apart."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops import common, pooling, reductions, slicing
from dynamo_xla.lowering.promotion import is_float, lowest
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import window_shifts
from dynamo_xla.lowering.workaround import workaround

_MAX_UNROLLED_WINDOW = 64


@CPU.replaces(reductions.reduce_minmax)
@workaround(fixed_in=(0, 12, 1))
def reduce_minmax_keeping_nan(
    reduce: Callable[..., Array], x: Array, axes: tuple[int, ...], keepdims: bool
) -> Array:
    """Reduce, and put NaN back. YNNPACK's large max and min reductions drop it."""
    found = reduce(x, axes, keepdims=keepdims)
    if not is_float(x.dtype):
        return found
    return jnp.where(jnp.any(jnp.isnan(x), axes, keepdims=keepdims), np.nan, found)


@CPU.replaces(common.maximum)
@workaround(fixed_in=(0, 12, 1))
def maximum_keeping_nan(x: Array, y: Any) -> Array:
    """An elementwise maximum as a select. XLA's drops NaN once it is fused into a large sum."""
    return jnp.where((x > y) | (x != x), x, y)


@CPU.replaces(common.minimum)
def minimum_keeping_nan(x: Array, y: Any) -> Array:
    return jnp.where((x < y) | (x != x), x, y)


@CPU.replaces(pooling.max_pool_values)
@workaround(fixed_in=(0, 12, 1))
def max_pool_keeping_nan(x: Array, windows: pooling.Windows) -> Array:
    """Max pooling over shifted copies. YNNPACK's kernel drops NaN, and is slower too."""
    if math.prod(windows.kernel) > _MAX_UNROLLED_WINDOW:
        return pooling.max_pool_with_indices(x, windows)[0]
    shifts = window_shifts(x, lowest(x.dtype), *windows.geometry().values())
    return functools.reduce(maximum_keeping_nan, shifts)


@workaround(fixed_in=(0, 12, 1))
def rounded_to_bfloat16(x: Array) -> Array:
    """Round explicitly. A cast to bfloat16 that is fused into a sum skips its rounding."""
    return lax.reduce_precision(x, 8, 7)


@CPU.replaces(slicing.written_values)
@workaround(report="openxla/xla#49176", fixed_in=(0, 12, 2))
def values_apart_from_their_target(values: Array, target: Array) -> Array:
    """Put a barrier before an in-place write.

    Fused with a read of its target, it reads its own output.
    """
    cannot_read_it = simplifier.is_constant(values) and not simplifier.is_constant(target)
    return values if cannot_read_it else lax.optimization_barrier(values)
