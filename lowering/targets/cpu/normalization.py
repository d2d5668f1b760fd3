"""Norms that read their input as it lies, channels-last or not, and store no copy of it."""

import math

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu.channels_last import (
    from_channels_last,
    is_channels_last,
    moved,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(normalization.moments)
def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Sums of the gaps from a first mean, and of their squares, give its error and the variance."""
    count = cast(math.prod(x.shape[axis] for axis in axes), x.dtype)
    # The library computes the gaps inside a sum only if nothing else reads them.
    first, second, rough = lax.optimization_barrier((jnp.sum(x, axes) / count,) * 3)
    error = jnp.sum(x - jnp.expand_dims(first, axes), axes) / count
    squares = jnp.sum(jnp.square(x - jnp.expand_dims(second, axes)), axes) / count
    is_finite = jnp.isfinite(error * error)
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    variance = jnp.abs(squares - jnp.where(is_finite, error * error, 0))
    return jnp.expand_dims(mean, axes), jnp.expand_dims(variance, axes)


class _ChannelsLast(normalization.Channels):
    """[row, *pixel, channel]."""

    def __init__(self, like: Array) -> None:
        self.like, self.others = like, tuple(range(like.ndim - 1))

    def image(self, x: Array) -> Array:
        return widen(moved(x))

    def vector(self, values: Array) -> Array:
        return widen(values)

    def result(self, y: Array) -> Array:
        return from_channels_last(cast(y, self.like.dtype))


@CPU.replaces(normalization.channels_of)
def channels_of(x: Array) -> normalization.Channels:
    return _ChannelsLast(x) if is_channels_last(x) else normalization.Channels(x)


class _ByChannel(normalization.Groups):
    def moments(self, image: Array) -> tuple[Array, ...]:
        """A group's variance is its channels' mean variance plus the variance of their means."""
        shape = image.shape[0], self.count, self.like.shape[1] // self.count
        means, variances = (each.reshape(shape) for each in moments(image, self.pixel_axes))
        mean, spread = moments(means, (2,))
        return mean[..., 0], spread[..., 0] + variances.mean(2)


class _GroupsLast(_ByChannel):
    """[row, *pixel, channel]."""

    def __init__(self, like: Array, count: int) -> None:
        super().__init__(like, count)
        self.pixel_axes = tuple(range(1, like.ndim - 1))

    def image(self, x: Array) -> Array:
        return widen(moved(x))

    def result(self, y: Array) -> Array:
        return from_channels_last(cast(y, self.like.dtype))


@CPU.replaces(normalization.groups_of)
def groups_of(x: Array, count: int) -> normalization.Groups:
    return (_GroupsLast if is_channels_last(x) else _ByChannel)(x, count)
