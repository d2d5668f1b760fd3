"""Layer, group and batch normalisation, each lowered whole.

Under padding, `valid` marks the true elements along the axes that the statistics are taken over.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    where_wanted,
)
from dynamo_xla.lowering.ops.reductions import element_count, mean_and_squares
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    Operand,
    PaddedOp,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

Axes = tuple[int, ...]
Optional = Array | None


@context.building_block
def moments(x: Array, axes: Axes, valid: Optional = None) -> tuple[Array, Array]:
    """The mean and the variance. Both keep the reduced dimensions."""
    mean, squares = mean_and_squares(x, axes, valid)
    return mean, squares / element_count(x, axes, x.dtype, valid)


@context.building_block
def gradient_sums(grad: Array, x: Array, mean: Array, axes: Axes, valid: Optional) -> list[Array]:
    return [jnp.sum(terms, axes, where=valid) for terms in (grad, grad * (x - mean))]


def _affine(x: Array, weight: Optional, bias: Optional) -> Array:
    x = x if weight is None else x * widen(weight)
    return x if bias is None else x + widen(bias)


@lowers(aten.native_layer_norm, runtime=("eps",))
def layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Optional,
    bias: Optional,
    eps: Any,
    *,
    valid: Optional = None,
) -> tuple[Array, Array, Array]:
    x = widen(x)
    mean, variance = moments(x, tuple(range(x.ndim - len(shape), x.ndim)), valid)
    inverse_std = lax.rsqrt(variance + cast(eps, x.dtype))
    return _affine((x - mean) * inverse_std, weight, bias), mean, inverse_std


def _with_mask(x: Operand, dims: Sequence[int]) -> Callable[[PaddedOp], Any]:
    return lambda op: op.plain(valid=op[x].validity(dims))


@padding_rule(aten.native_layer_norm)
def layer_norm_padding(
    result: Operand, x: Operand, shape: Sequence[Any], *rest: Any
) -> PaddingRule:
    operands = {each: each.labels() for each in leaves([x, rest], Operand)}
    lower = _with_mask(x, range(-len(shape), 0))
    return PaddingRule(operands, [x.labels()], shapes=shape, lower=lower)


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
    *,
    valid: Optional = None,
) -> list[Optional]:
    grad, inverse_std = widen(grad), widen(inverse_std)
    normalised = (widen(x) - widen(mean)) * inverse_std
    outer = tuple(range(x.ndim - len(shape)))
    inner = tuple(range(len(outer), x.ndim))

    def input_gradient() -> Array:
        scaled = _affine(grad, weight, None)
        offset = jnp.mean(scaled, inner, keepdims=True, where=valid)
        slope = jnp.mean(scaled * normalised, inner, keepdims=True, where=valid)
        return (scaled - offset - normalised * slope) * inverse_std

    return where_wanted(
        wanted,
        input_gradient,
        lambda: jnp.sum(grad * normalised, outer),
        lambda: jnp.sum(grad, outer),
    )


@padding_rule(aten.native_layer_norm_backward)
def layer_norm_backward_padding(
    result: Operand, grad: Operand, x: Operand, shape: Sequence[Any], *rest: Any
) -> PaddingRule:
    operands = {each: each.labels() for each in leaves([grad, x, rest], Operand)}
    rows, features = x.labels()[: -len(shape)], x.labels()[-len(shape) :]
    lower = _with_mask(x, range(-len(shape), 0))
    return PaddingRule(operands, [x.labels(), features], reduced=rows, shapes=shape, lower=lower)


class Image:
    """The axes of an image that group and batch norm compute in: [row, channel, pixel]."""

    pixel_axes: Axes = (2,)

    def __init__(self, like: Array) -> None:
        self.like = like

    def of(self, x: Array) -> Array:
        return widen(x.reshape(*x.shape[:2], math.prod(x.shape[2:])))

    def result(self, y: Array) -> Array:
        return cast(y, self.like.dtype).reshape(self.like.shape)

    def mask(self, valid: Optional) -> Optional:
        if valid is None:
            return None
        return self.of(jnp.broadcast_to(valid, (*valid.shape[:2], *self.like.shape[2:])))

    def vector(self, by_channel: Array) -> Array:
        """Shape [channel] to broadcast against the image."""
        return widen(by_channel)[:, None]

    def spread(self, by_channel: Array) -> Array:
        """Shape [row, channel] or [channel] to broadcast against the image."""
        return jnp.expand_dims(jnp.atleast_2d(widen(by_channel)), self.pixel_axes)


@context.building_block
def image_layout(x: Array) -> Image:
    return Image(x)


def _by_channel(by_group: Array, channels: int) -> Array:
    return jnp.repeat(widen(by_group), channels // by_group.shape[1], 1)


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
    *,
    valid: Optional = None,
) -> tuple[Array, ...]:
    form, channels = image_layout(x), x.shape[1]
    image, shape = form.of(x), (x.shape[0], groups, channels // groups)
    means, variances = (m.reshape(shape) for m in moments(image, form.pixel_axes, form.mask(valid)))
    # A group's variance is the variance of its channels' means, plus their mean variance.
    mean, between = moments(means, (2,))
    mean, variance = mean[..., 0], between[..., 0] + variances.mean(2)
    inverse_std = lax.rsqrt(variance + eps)
    scale = _affine(_by_channel(inverse_std, channels), weight, None)
    y = (image - form.spread(_by_channel(mean, channels))) * form.spread(scale)
    return form.result(y if bias is None else y + form.spread(bias)), mean, inverse_std


@padding_rule(aten.native_group_norm)
def group_norm_padding(result: Operand, x: Operand, *rest: Any) -> PaddingRule:
    labels, lower = x.labels([1]), _with_mask(x, range(2, x.rank))
    return PaddingRule({x: labels}, [labels], shapes=[rest[2], rest[4]], lower=lower)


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
    *,
    valid: Optional = None,
) -> list[Optional]:
    form, channels = image_layout(x), x.shape[1]
    grad, inverse_std, valid = form.of(grad), _by_channel(inverse_std, channels), form.mask(valid)
    image, mean = form.of(x), form.spread(_by_channel(mean, channels))
    total, dot = gradient_sums(grad, image, mean, form.pixel_axes, valid)
    along_input, normalised = dot * inverse_std, (image - mean) * form.spread(inverse_std)

    def group_mean(sums: Array) -> Array:
        grouped = _affine(sums, weight, None).reshape(x.shape[0], groups, channels // groups)
        count = element_count(image, form.pixel_axes, sums.dtype, valid) * (channels // groups)
        return form.spread(_by_channel(grouped.sum(-1) / count, channels) * inverse_std)

    def input_gradient() -> Array:
        slope, offset = group_mean(along_input), group_mean(total)
        scale = form.spread(_affine(inverse_std, weight, None))
        return form.result(grad * scale - offset - normalised * slope)

    return where_wanted(wanted, input_gradient, lambda: along_input.sum(0), lambda: total.sum(0))


@padding_rule(aten.native_group_norm_backward)
def group_norm_backward_padding(
    result: Operand, grad: Operand, x: Operand, mean: Operand, inverse_std: Operand, *rest: Any
) -> PaddingRule:
    labels, lower = x.labels([1]), _with_mask(x, range(2, x.rank))
    operands = dict.fromkeys([grad, x, mean, inverse_std], labels)
    shapes = rest[1], rest[3]
    return PaddingRule(operands, [labels, [EXACT]], reduced=labels[:1], shapes=shapes, lower=lower)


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
    *,
    valid: Optional = None,
) -> tuple[Array, ...]:
    form = image_layout(x)
    image, axes, valid = form.of(x), (0, *form.pixel_axes), form.mask(valid)
    if training:
        mean, variance = (moment.ravel() for moment in moments(image, axes, valid))
    else:
        mean, variance = widen(running_mean), widen(running_var)
    inverse_std = lax.rsqrt(variance + cast(eps, variance.dtype))
    scale = _affine(inverse_std, weight, None)
    y = (image - form.vector(mean)) * form.vector(scale)
    y = form.result(y if bias is None else y + form.vector(bias))
    if training and running_mean is not None:
        count, rate = element_count(image, axes, mean.dtype, valid), cast(momentum, mean.dtype)
        unbiased = variance * count / (count - 1)
        running_mean = rate * mean + (1 - rate) * widen(running_mean)
        running_var = rate * unbiased + (1 - rate) * widen(running_var)
    if context.result_shape(1) == (0,):  # eager saves no statistics in evaluation
        mean, inverse_std = mean[:0], inverse_std[:0]
    return y, mean, inverse_std, running_mean, running_var


@lowers(aten._native_batch_norm_legit_no_training, runtime=("momentum", "eps"))
def batch_norm_in_evaluation(
    x: Array,
    weight: Optional,
    bias: Optional,
    mean: Array,
    var: Array,
    momentum: Any,
    eps: Any,
    **mask: Optional,
) -> tuple[Array, ...]:
    return batch_norm(x, weight, bias, mean, var, False, momentum, eps)[:3]


@lowers(aten._native_batch_norm_legit.no_stats, runtime=("momentum", "eps"))
def batch_norm_without_statistics(
    x: Array,
    weight: Optional,
    bias: Optional,
    training: bool,
    momentum: Any,
    eps: Any,
    **mask: Optional,
) -> tuple[Array, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps, **mask)[:3]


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
    **mask: Optional,
) -> tuple[Array, ...]:
    """Batch norm without the new running statistics.

    Tracing and eager mode both turn the form that updates statistics into the functional op.
    """
    return batch_norm(x, weight, bias, mean, var, training, momentum, eps, **mask)[:3]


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
    *,
    valid: Optional = None,
) -> list[Optional]:
    form = image_layout(x)
    axes, valid = (0, *form.pixel_axes), form.mask(valid)
    if not training:
        mean, inverse_std = running_mean, lax.rsqrt(widen(running_var) + eps)
    grad, image, mean = form.of(grad), form.of(x), form.vector(mean)
    normalised = (image - mean) * form.vector(inverse_std)
    scale = form.vector(_affine(widen(inverse_std), weight, None))
    grad_bias, dot = gradient_sums(grad, image, mean, axes, valid)
    grad_weight = dot * widen(inverse_std)
    if training:
        count = element_count(grad, axes, grad.dtype, valid)
        grad -= form.vector(grad_bias / count) + normalised * form.vector(grad_weight / count)
    return where_wanted(
        wanted, lambda: form.result(grad * scale), lambda: grad_weight, lambda: grad_bias
    )


@padding_rule(
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
    *(aten._native_batch_norm_legit.no_stats, aten.native_batch_norm),
    aten.native_batch_norm_backward,
)
def batch_norm_padding(result: Operand, *arguments: Any) -> PaddingRule:
    tensors = leaves(arguments, Operand)
    labels = tensors[0].labels([1], "channel")
    operands = {x: labels if x.rank > 1 else ["channel"] for x in tensors}
    lower = _with_mask(tensors[0], [0, *range(2, tensors[0].rank)])
    return PaddingRule(operands, [labels, ["channel"]], lower=lower)
