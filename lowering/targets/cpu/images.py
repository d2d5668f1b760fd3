"""Pooling, batch norm, sums and joins of an image that a convolution has left channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering.ops import normalization, pooling, reductions, shapes
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu.channels_last import (
    from_channels_last,
    is_channels_last,
    to_channels_last,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(pooling.over_planes)
def over_planes(x: Array, rank: int, pool: Callable[[Array, int], Any]) -> Any:
    if not (is_channels_last(x) and x.ndim == rank + 2):
        return pool(x, 0)
    return jax.tree.map(from_channels_last, pool(to_channels_last(x), 1))


class _ChannelsLast(normalization.Channels):
    """[pixel, channel]."""

    others = (0,)

    def image(self, x: Array) -> Array:
        return widen(to_channels_last(x)).reshape(-1, x.shape[1])

    def vector(self, values: Array) -> Array:
        return widen(values)

    def result(self, y: Array) -> Array:
        rows, channels, *pixels = self.like.shape
        return from_channels_last(cast(y, self.like.dtype).reshape(rows, *pixels, channels))


@CPU.replaces(normalization.channels_of)
def channels_of(x: Array) -> normalization.Channels:
    return _ChannelsLast(x) if is_channels_last(x) else normalization.Channels(x)


@CPU.replaces(reductions.total)
def total(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if not is_channels_last(x):
        return jnp.sum(x, axes, x.dtype, keepdims=keepdims)
    stored_axes = tuple(x.ndim - 1 if a == 1 else max(a - 1, 0) for a in axes)
    kept = jnp.moveaxis(jnp.sum(to_channels_last(x), stored_axes, x.dtype, keepdims=True), -1, 1)
    return kept if keepdims else kept.squeeze(axes)


@CPU.replaces(shapes.joined)
def joined(parts: Sequence[Array], axis: int) -> Array:
    if axis == 1 and any(map(is_channels_last, parts)):
        return from_channels_last(jnp.concatenate([*map(to_channels_last, parts)], -1))
    return lax.concatenate(parts, axis)
