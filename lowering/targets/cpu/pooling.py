"""Pooling as fused loops over shifted copies. XLA:CPU's windows go element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import pooling
from dynamo_xla.lowering.ops.common import along
from dynamo_xla.lowering.ops.pooling import Windows
from dynamo_xla.lowering.promotion import lowest
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import (
    MAX_TERMS,
    Overlaps,
    taken,
    tap_offsets,
    total,
    window_shifts,
)


@CPU.replaces(pooling.over_planes)
def over_planes(x: Array, rank: int, pool: Callable[[Array, int], Any]) -> Any:
    if not (x.ndim == rank + 2 and layout.is_channels_last(x)):
        return pool(x, 0)
    pooled = pool(layout.to_channels_last(x), 1)
    return jax.tree.map(layout.from_channels_last, pooled)


def _is_unrolled(windows: Windows) -> bool:
    is_static = all(isinstance(size, int) for size in windows.sizes)
    is_small = is_static and math.prod(windows.sizes) <= np.iinfo(np.int32).max
    return is_small and math.prod(windows.kernel) <= MAX_TERMS


@CPU.replaces(pooling.sum_pool)
def sum_pool(x: Array, windows: Windows) -> Array:
    if not _is_unrolled(windows):
        return context.portable_form(pooling.sum_pool)(x, windows)
    return materialize(total(window_shifts(x, 0, *windows.geometry().values())))


@CPU.replaces(pooling.max_pool_with_indices)
def max_pool_with_indices(x: Array, windows: Windows) -> tuple[Array, Array]:
    if not _is_unrolled(windows):
        return context.portable_form(pooling.max_pool_with_indices)(x, windows)
    shifts = [*window_shifts(x, lowest(x.dtype), *windows.geometry().values())]
    offsets = tap_offsets(windows.kernel, windows.dilation)
    best, at = shifts[0], jnp.int32(-1)
    for shift, offset in zip(shifts, offsets, strict=True):
        position = _positions(windows, offset)
        # The first maximum wins; among NaNs, the last. Padding never does.
        wins = (shift > best) | (shift != shift) | (at < 0)
        best, at = jnp.where(wins, shift, best), jnp.where(wins, position, at)
    return materialize(best), materialize(at).astype(np.int64)


def _positions(windows: Windows, offset: np.ndarray) -> Array:
    """The flat position of one tap in each window; negative in the padding."""
    rank = len(windows.sizes) + windows.trailing
    columns = windows.pooled, windows.sizes, windows.stride, offset - windows.padding
    places = [
        (along(np.arange(count, dtype=np.int32) * s + np.int32(first), axis, rank), size)
        for axis, (count, size, s, first) in enumerate(zip(*columns, strict=True))
    ]
    flat = functools.reduce(lambda f, p: f * p[1] + p[0], places, jnp.int32(0))
    inside = functools.reduce(jnp.logical_and, ((p >= 0) & (p < n) for p, n in places))
    return jnp.where(inside, flat, -1)


@CPU.replaces(pooling.max_pool_grad)
def max_pool_grad(grad: Array, indices: Array, windows: Windows) -> Array:
    """Each pixel collects from the windows that cover it, if it was their maximum."""
    sizes, steps = windows.sizes, (windows.stride, windows.padding, windows.dilation)
    if not (
        _is_unrolled(windows) and grad.ndim == len(sizes) + 2 and layout.is_channels_last(grad)
    ):
        return context.portable_form(pooling.max_pool_grad)(grad, indices, windows)
    flat = grad.shape[0], math.prod(windows.pooled), grad.shape[1]
    grad = materialize(layout.to_channels_last(grad)).reshape(flat)
    winners = materialize(layout.to_channels_last(indices).astype(np.int32)).reshape(flat)
    own = jnp.arange(math.prod(sizes), dtype=np.int32).reshape(*sizes, 1)
    terms = (
        jnp.where(exists[..., None] & (taken(winners, at, 1) == own), taken(grad, at, 1), 0)
        for exists, at, _ in Overlaps(sizes, windows.pooled, windows.kernel, *steps).terms()
    )
    return layout.from_channels_last(materialize(total(terms)))
