"""Sums, joins, slices and padding of an image that a convolution has left channels-last."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import pad, reductions, shapes, slicing
from dynamo_xla.lowering.targets.cpu.channels_last import (
    from_channels_last,
    is_channels_last,
    moved,
    stored_axis,
)
from dynamo_xla.lowering.targets.cpu.sums import summed
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(reductions.reduce_sum)
def reduce_sum(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if is_channels_last(x):
        kept = summed(moved(x), tuple(stored_axis(axis, x.ndim) for axis in axes))
        kept = jnp.moveaxis(kept, -1, 1)
    else:
        kept = summed(x, axes)
    return kept if keepdims else kept.squeeze(axes)


@CPU.replaces(shapes.concatenate)
def concatenate(parts: Sequence[Array], axis: int) -> Array:
    if axis == 1 and any(map(is_channels_last, parts)):
        return from_channels_last(jnp.concatenate([*map(moved, parts)], -1))
    return lax.concatenate(parts, axis)


@CPU.replaces(slicing.sliced)
def sliced(x: Array, start: int, stop: int, step: int, axis: int) -> Array:
    if not is_channels_last(x):
        return lax.slice_in_dim(x, start, stop, step, axis)
    part = lax.slice_in_dim(moved(x), start, stop, step, stored_axis(axis, x.ndim))
    return from_channels_last(part)


@CPU.replaces(pad.padded)
def padded(x: Array, value: Array, widths: Sequence[tuple[int, int]]) -> Array:
    plain = context.portable_form(pad.padded)
    if not is_channels_last(x):
        return plain(x, value, widths)
    return from_channels_last(plain(moved(x), value, [widths[0], *widths[2:], widths[1]]))
