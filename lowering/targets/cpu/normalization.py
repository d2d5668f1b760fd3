"""Norms that read their input as it lies, channels-last or not, and store no copy of it."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.ops.reductions import element_count
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu import casts
from dynamo_xla.lowering.targets.cpu.channels_last import (
    from_channels_last,
    is_channels_last,
    moved,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


def _for_sums(x: Array, count: int) -> list[Array]:
    """One widened copy of `x` for each sum.

    YNNPACK fuses the widening only if nothing else reads it.
    """
    narrow = casts.before_widening(x)
    if narrow is None or narrow.dtype != jnp.bfloat16:
        return [x] * count
    return [own.astype(x.dtype) for own in lax.optimization_barrier([narrow] * count)]


@CPU.replaces(normalization.moments)
def moments(x: Array, axes: tuple[int, ...], valid: Array | None = None) -> tuple[Array, Array]:
    """Deviations from a first mean give both its rounding error and the variance."""
    count, xs = element_count(x, axes, x.dtype, valid), _for_sums(x, 3)
    total = functools.partial(jnp.sum, axis=axes, where=valid)
    # The barrier prevents CSE of x - mean, so that YNNPACK fuses it into each reduction.
    first, second, rough = lax.optimization_barrier((total(xs[0]) / count,) * 3)
    error = total(xs[1] - jnp.expand_dims(first, axes)) / count
    squares = total(jnp.square(xs[2] - jnp.expand_dims(second, axes))) / count
    is_finite = jnp.isfinite(error * error)
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    variance = jnp.abs(squares - jnp.where(is_finite, error * error, 0))
    return jnp.expand_dims(mean, axes), jnp.expand_dims(variance, axes)


@CPU.replaces(normalization.centered_dot)
def centered_dot(
    grad: Array, x: Array, mean: Array, axes: tuple[int, ...], valid: Array | None
) -> Array:
    """sum(grad * (x - mean)). The barrier prevents CSE of x - mean, so YNNPACK fuses it."""
    own = lax.optimization_barrier(mean.squeeze())
    grad, x = (_for_sums(each, 1)[0] for each in (grad, x))
    return jnp.sum(grad * (x - own.reshape(mean.shape)), axes, where=valid)


class _ChannelsLast(normalization.Image):
    """[row, *pixel, channel]."""

    def __init__(self, like: Array) -> None:
        self.like, self.pixel_axes = like, tuple(range(1, like.ndim - 1))

    def of(self, x: Array) -> Array:
        return widen(moved(x))

    def vector(self, by_channel: Array) -> Array:
        return widen(by_channel)

    def result(self, y: Array) -> Array:
        return from_channels_last(cast(y, self.like.dtype))


@CPU.replaces(normalization.image_layout)
def image_layout(x: Array) -> normalization.Image:
    return _ChannelsLast(x) if is_channels_last(x) else normalization.Image(x)
