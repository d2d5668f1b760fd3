"""Sums and maxima of channels-last images, and across long rows."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import activations, reductions
from dynamo_xla.lowering.promotion import is_float
from dynamo_xla.lowering.targets.cpu.layout import is_channels_last, materialize, moved, stored_axis
from dynamo_xla.lowering.targets.cpu.target import CPU

#: YNNPACK in jaxlib 0.10 takes fifty times too long to reduce across longer rows.
_LONG_ROW = 1 << 14
_TERMS_PER_LOOP = 16


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """Sum over `axes`, and keep the reduced dimensions."""
    if not _crosses_long_rows(x, axes):
        return jnp.sum(x, axes, x.dtype, keepdims=True)
    for axis in axes:
        x = _folded(jnp.add, x, axis)
    return jnp.where(x == 0, 0, x)  # a sum starts from 0.0, so it is never -0.0


def _crosses_long_rows(x: Array, axes: tuple[int, ...]) -> bool:
    is_plain = isinstance(x.size, int) and x.size > 0 and not context.current().partitioned
    if not (axes and is_plain and is_float(x.dtype)):
        return False
    return math.prod(x.shape[max(axes) + 1 :]) > _LONG_ROW


def _folded(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """Bands of rows are combined in fused loops, until one row is left."""
    length = x.shape[axis]
    if length == 1:
        return x
    x, height = lax.optimization_barrier(x), -(-length // _TERMS_PER_LOOP)
    whole = length - length % height
    bands = (lax.slice_in_dim(x, at, at + height, axis=axis) for at in range(0, whole, height))
    folded = _folded(combine, materialize(functools.reduce(combine, bands)), axis)
    if whole == length:
        return folded
    return combine(folded, _folded(combine, lax.slice_in_dim(x, whole, length, axis=axis), axis))


@CPU.replaces(activations.reduced_along)
def reduced_along(reduce: Callable[..., Array], x: Array, dim: int) -> Array:
    axis = dim % x.ndim
    if _crosses_long_rows(x, (axis,)):
        return _folded(jnp.add if reduce is jnp.sum else jnp.maximum, x, axis)
    return reduce(x, axis, keepdims=True)


@CPU.replaces(reductions.reduce_sum)
def reduce_sum(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if is_channels_last(x):
        kept = summed(moved(x), tuple(stored_axis(axis, x.ndim) for axis in axes))
        kept = jnp.moveaxis(kept, -1, 1)
    else:
        kept = summed(x, axes)
    return kept if keepdims else kept.squeeze(axes)
