"""One function for each fault of XLA:CPU's kernels. Those of its simplifier are apart."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops import arithmetic, common, pooling, reductions
from dynamo_xla.lowering.promotion import is_float, lowest
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import window_shifts
from dynamo_xla.lowering.workaround import workaround

_MAX_UNROLLED_WINDOW = 64


@CPU.replaces(reductions.extreme)
@workaround()
def extreme_that_keeps_nan(
    reduce: Callable[..., Array], x: Array, axes: tuple[int, ...], keepdims: bool
) -> Array:
    """The library's kernel for a large maximum or minimum drops NaN."""
    found = reduce(x, axes, keepdims=keepdims)
    if not is_float(x.dtype):
        return found
    return jnp.where(jnp.any(jnp.isnan(x), axes, keepdims=keepdims), np.nan, found)


@CPU.replaces(common.larger)
@workaround()
def larger_that_keeps_nan(x: Array, y: Any) -> Array:
    """An elementwise maximum drops NaN once it is fused into a large sum."""
    return jnp.where((x > y) | (x != x), x, y)


@CPU.replaces(common.smaller)
def smaller_that_keeps_nan(x: Array, y: Any) -> Array:
    return jnp.where((x < y) | (x != x), x, y)


@CPU.replaces(pooling.window_maximum)
@workaround()
def window_maximum_that_keeps_nan(x: Array, windows: pooling.Windows) -> Array:
    """The library's kernel for a window's maximum drops NaN. Shifted copies are also faster."""
    if math.prod(windows.kernel) > _MAX_UNROLLED_WINDOW:
        return pooling.located_maximum(x, windows)[0]
    shifts = window_shifts(x, lowest(x.dtype), *windows.geometry().values())
    return functools.reduce(larger_that_keeps_nan, shifts)


@workaround()
def rounded_to_bfloat16(x: Array) -> Array:
    """A sum that a conversion to bfloat16 is fused into skips the rounding."""
    return lax.reduce_precision(x, 8, 7)


@CPU.replaces(arithmetic.true_divide)
@workaround()
def division_that_stays_one(x: Array, y: Array) -> Array:
    """Division by a constant or a broadcast becomes a product with its reciprocal."""
    # XLA cannot see that this choice always falls on `y`.
    never = x == lax.optimization_barrier(jnp.full((), np.nan, jnp.result_type(x, y)))
    return x / jnp.where(never, x, y)
