"""Depthwise convolutions of images that are not channels-last, which then need no transposes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from dynamo_xla.kernels import planar as kernel
from dynamo_xla.kernels.sliding import Axis, Sliding
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import where_wanted
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.kernels.target import eager_strides, takes


def is_planar(x: Array, position: int) -> bool:
    """`position` is that of `x` among the op's arguments."""
    return takes(x) and not layout.is_channels_last(x) and eager_strides(position)[-1] == 1


def _as_images(x: Array) -> Array:
    return x[:, :, None] if x.ndim == 3 else x


def _suits(x: Array, weight: Array, sliding: Sliding) -> bool:
    return len(weight) == x.shape[1] and kernel.suits(_as_images(x), sliding)


def convolve(x: Array, weight: Array, bias: Array | None, sliding: Sliding) -> Array | None:
    if not _suits(x, weight, sliding):
        return None
    y = kernel.convolve(_as_images(x), weight, bias, sliding, context.result_dtype())
    return y.reshape(context.result_shape())


def _opposite(axis: Axis) -> Axis:
    padding = (axis.taps - 1) * axis.dilation - axis.padding
    return axis._replace(size=axis.positions, padding=padding, positions=axis.size)


def gradients(
    grad: Array, x: Array, weight: Array, sliding: Sliding, wanted: Sequence[bool]
) -> list[Any] | None:
    grads, backward = (
        _as_images(grad),
        Sliding(_opposite(sliding.down), _opposite(sliding.across), sliding.groups),
    )
    is_strided = max(sliding.down.stride, sliding.across.stride) > 1
    if is_strided or not (_suits(x, weight, sliding) and _suits(grad, weight, backward)):
        return None
    flipped = jnp.flip(weight.reshape(len(weight), -1), 1)
    return where_wanted(
        wanted,
        lambda: kernel.convolve(grads, flipped, None, backward, x.dtype).reshape(x.shape),
        lambda: kernel.weight_gradient(grads, _as_images(x), sliding).reshape(weight.shape),
        lambda: widen(grads).sum((2, 3)).sum(0),
    )
