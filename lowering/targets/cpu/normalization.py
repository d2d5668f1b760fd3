"""Norms that read their input as it lies, channels-last or not, and store no copy of it."""

import math

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu import casts
from dynamo_xla.lowering.targets.cpu.channels_last import (
    from_channels_last,
    is_channels_last,
    moved,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


def _for_sums(x: Array, count: int) -> list[Array]:
    """The library widens bfloat16 inside a sum, if no other op reads the wide values."""
    narrow = casts.before_widening(x)
    if narrow is None or narrow.dtype != jnp.bfloat16:
        return [x] * count
    return [own.astype(x.dtype) for own in lax.optimization_barrier([narrow] * count)]


@CPU.replaces(normalization.moments)
def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Sums of the gaps from a first mean, and of their squares, give its error and the variance."""
    count = cast(math.prod(x.shape[axis] for axis in axes), x.dtype)
    xs = _for_sums(x, 3)
    # The library computes the gaps inside a sum only if nothing else reads them.
    first, second, rough = lax.optimization_barrier((jnp.sum(xs[0], axes) / count,) * 3)
    error = jnp.sum(xs[1] - jnp.expand_dims(first, axes), axes) / count
    squares = jnp.sum(jnp.square(xs[2] - jnp.expand_dims(second, axes)), axes) / count
    is_finite = jnp.isfinite(error * error)
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    variance = jnp.abs(squares - jnp.where(is_finite, error * error, 0))
    return jnp.expand_dims(mean, axes), jnp.expand_dims(variance, axes)


@CPU.replaces(normalization.sum_against_gaps)
def sum_against_gaps(grad: Array, x: Array, mean: Array, axes: tuple[int, ...]) -> Array:
    """With a mean of their own, the gaps have no other reader, and are not stored."""
    own = lax.optimization_barrier(mean.squeeze())
    grad, x = (_for_sums(each, 1)[0] for each in (grad, x))
    return jnp.sum(grad * (x - own.reshape(mean.shape)), axes)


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
