"""Layer, group and batch normalisation, each lowered whole."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten, where_wanted
from dynamo_xla.lowering.ops.reductions import centred
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

Axes = tuple[int, ...]
Optional = Array | None


@context.building_block
def moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean, squares = centred(x, axes)
    return mean, squares / cast(math.prod(x.shape[axis] for axis in axes), x.dtype)


@context.building_block
def sum_against_gaps(grad: Array, x: Array, mean: Array, axes: Axes) -> Array:
    return jnp.sum(grad * (x - mean), axes)


def _affine(x: Array, weight: Optional, bias: Optional) -> Array:
    x = x if weight is None else x * widen(weight)
    return x if bias is None else x + widen(bias)


def _input_gradient(grad: Array, normalised: Array, inverse_std: Array, axes: Axes) -> Array:
    mean_grad = jnp.mean(grad, axes, keepdims=True)
    along_input = jnp.mean(grad * normalised, axes, keepdims=True)
    return (grad - mean_grad - normalised * along_input) * inverse_std


@lowers(aten.native_layer_norm, runtime=("eps",))
def layer_norm(
    x: Array, shape: Sequence[int], weight: Optional, bias: Optional, eps: Any
) -> tuple[Array, Array, Array]:
    x = widen(x)
    mean, variance = moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    inverse_std = lax.rsqrt(variance + cast(eps, x.dtype))
    return _affine((x - mean) * inverse_std, weight, bias), mean, inverse_std


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    inverse_std: Array,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> list[Optional]:
    grad, inverse_std = widen(grad), widen(inverse_std)
    normalised = (widen(x) - widen(mean)) * inverse_std
    outer = tuple(range(x.ndim - len(shape)))
    inner = tuple(range(len(outer), x.ndim))
    return where_wanted(
        wanted,
        lambda: _input_gradient(_affine(grad, weight, None), normalised, inverse_std, inner),
        lambda: jnp.sum(grad * normalised, outer),
        lambda: jnp.sum(grad, outer),
    )


class Groups:
    """An image as [row, channel, pixel], with its channels in groups."""

    pixel_axes: Axes = (2,)

    def __init__(self, like: Array, count: int) -> None:
        self.like, self.count = like, count
        self.size = math.prod(like.shape[1:]) // count

    def image(self, x: Array) -> Array:
        return widen(x.reshape(*x.shape[:2], math.prod(x.shape[2:])))

    def result(self, y: Array) -> Array:
        return cast(y, self.like.dtype).reshape(self.like.shape)

    def moments(self, image: Array) -> tuple[Array, ...]:
        grouped = image.reshape(image.shape[0], self.count, self.size)
        return tuple(moment[..., 0] for moment in moments(grouped, (2,)))

    def means(self, totals: Array) -> Array:
        """From each channel's total, [row, channel], to [row, group]."""
        grouped = totals.reshape(totals.shape[0], self.count, totals.shape[1] // self.count)
        return grouped.sum(-1) / cast(self.size, totals.dtype)

    def by_channel(self, by_group: Array) -> Array:
        return jnp.repeat(widen(by_group), self.like.shape[1] // self.count, 1)

    def spread(self, by_channel: Array) -> Array:
        """[row, channel] or [channel], to broadcast against the image."""
        return jnp.expand_dims(jnp.atleast_2d(widen(by_channel)), self.pixel_axes)


@context.building_block
def groups_of(x: Array, count: int) -> Groups:
    return Groups(x, count)


@lowers(aten.native_group_norm)
def group_norm(
    x: Array,
    weight: Optional,
    bias: Optional,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Array, ...]:
    form = groups_of(x, groups)
    image = form.image(x)
    mean, variance = form.moments(image)
    inverse_std = lax.rsqrt(variance + eps)
    scale = _affine(form.by_channel(inverse_std), weight, None)
    y = (image - form.spread(form.by_channel(mean))) * form.spread(scale)
    return form.result(y if bias is None else y + form.spread(bias)), mean, inverse_std


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    inverse_std: Array,
    weight: Optional,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> list[Optional]:
    form = groups_of(x, groups)
    grad, inverse_std = form.image(grad), form.by_channel(inverse_std)
    image, mean = form.image(x), form.spread(form.by_channel(mean))
    along_input = sum_against_gaps(grad, image, mean, form.pixel_axes) * inverse_std
    normalised, total = (image - mean) * form.spread(inverse_std), jnp.sum(grad, form.pixel_axes)

    def input_gradient() -> Array:
        slope, offset = (
            form.spread(form.by_channel(form.means(_affine(sums, weight, None))) * inverse_std)
            for sums in (along_input, total)
        )
        scale = form.spread(_affine(inverse_std, weight, None))
        return form.result(grad * scale - offset - normalised * slope)

    return where_wanted(wanted, input_gradient, lambda: along_input.sum(0), lambda: total.sum(0))


class Channels:
    """An image and its per-channel vectors, shaped to broadcast: [row, channel, pixel]."""

    #: The axes that are not the channel's.
    others: Axes = (0, 2)

    def __init__(self, like: Array) -> None:
        self.like = like

    def image(self, x: Array) -> Array:
        return widen(x.reshape(*x.shape[:2], math.prod(x.shape[2:])))

    def vector(self, values: Array) -> Array:
        return widen(values)[:, None]

    def result(self, y: Array) -> Array:
        return cast(y, self.like.dtype).reshape(self.like.shape)


@context.building_block
def channels_of(x: Array) -> Channels:
    return Channels(x)


@lowers(aten._native_batch_norm_legit_functional, runtime=("momentum", "eps"))
def batch_norm(
    x: Array,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[Array, ...]:
    channels = channels_of(x)
    image = channels.image(x)
    if training:
        mean, variance = (moment.ravel() for moment in moments(image, channels.others))
    else:
        mean, variance = widen(running_mean), widen(running_var)
    inverse_std = lax.rsqrt(variance + cast(eps, variance.dtype))
    scale = _affine(inverse_std, weight, None)
    y = (image - channels.vector(mean)) * channels.vector(scale)
    y = channels.result(y if bias is None else y + channels.vector(bias))
    if training and running_mean is not None:
        count, rate = math.prod(image.shape[d] for d in channels.others), cast(momentum, mean.dtype)
        unbiased = variance * cast(count, mean.dtype) / cast(count - 1, mean.dtype)
        running_mean = rate * mean + (1 - rate) * widen(running_mean)
        running_var = rate * unbiased + (1 - rate) * widen(running_var)
    if context.result_shape(1) == (0,):  # eager saves no statistics in evaluation
        mean, inverse_std = mean[:0], inverse_std[:0]
    return y, mean, inverse_std, running_mean, running_var


@lowers(aten._native_batch_norm_legit_no_training, runtime=("momentum", "eps"))
def batch_norm_in_evaluation(
    x: Array, weight: Optional, bias: Optional, mean: Array, var: Array, momentum: Any, eps: Any
) -> tuple[Array, ...]:
    return batch_norm(x, weight, bias, mean, var, False, momentum, eps)[:3]


@lowers(aten._native_batch_norm_legit.no_stats, runtime=("momentum", "eps"))
def batch_norm_without_statistics(
    x: Array, weight: Optional, bias: Optional, training: bool, momentum: Any, eps: Any
) -> tuple[Array, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


@lowers(aten.native_batch_norm, runtime=("momentum", "eps"))
def batch_norm_that_writes_nothing(
    x: Array,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    var: Optional,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[Array, ...]:
    """Tracing and eager mode both turn the form that updates statistics into the functional op."""
    return batch_norm(x, weight, bias, mean, var, training, momentum, eps)[:3]


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Optional,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    inverse_std: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Optional]:
    channels = channels_of(x)
    if not training:
        mean, inverse_std = running_mean, lax.rsqrt(widen(running_var) + eps)
    grad, image, mean = channels.image(grad), channels.image(x), channels.vector(mean)
    normalised = (image - mean) * channels.vector(inverse_std)
    scale = channels.vector(_affine(widen(inverse_std), weight, None))
    grad_weight = sum_against_gaps(grad, image, mean, channels.others) * widen(inverse_std)
    grad_bias = jnp.sum(grad, channels.others)
    if training:
        count = cast(math.prod(grad.shape[d] for d in channels.others), grad.dtype)
        grad -= channels.vector(grad_bias / count) + normalised * channels.vector(
            grad_weight / count
        )
    return where_wanted(
        wanted, lambda: channels.result(grad * scale), lambda: grad_weight, lambda: grad_bias
    )
