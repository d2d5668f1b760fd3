"""Sampling an image or a volume at arbitrary points."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.common import (
    aten,
)
from dynamo_xla.lowering.ops.convolution import from_channels_last, to_channels_last
from dynamo_xla.lowering.ops.resampling import cubic_weight
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(at: Array, size: int, padding: int, corners: bool) -> Array:
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if corners else (-0.5, size)
        folded = jnp.abs(at - low) % (2 * span)
        at = jnp.where(folded < span, folded, 2 * span - folded) + low
    return jnp.where(at <= 0, 0, jnp.where(at >= size - 1, size - 1, at))


def _taps(
    unit: Array, size: int, mode: int, padding: int, corners: bool
) -> list[tuple[Array, Any]]:
    """Positions and weights along one axis, for coordinates from -1 to 1."""
    from_edge = lax.optimization_barrier(unit + 1)  # multiplied out, it would cancel near -1
    at = from_edge * ((size - 1) / 2) if corners else (from_edge * size - 1) / 2
    if mode == _CUBIC:
        left = lax.stop_gradient(jnp.floor(at))
        return [
            (
                _brought_inside(left + k, size, padding, corners),
                cubic_weight(at - left - k if k <= 0 else left + k - at),
            )
            for k in range(-1, 3)
        ]
    at = _brought_inside(at, size, padding, corners)
    if mode == _NEAREST:
        return [(jnp.rint(at), 1)]
    left = jnp.floor(at)
    return [(left, left + 1 - at), (left + 1, at - left)]


def _refuses_16_bits(node: Node) -> str | None:
    is_narrow = nodes.argument(node, "grid").dtype.itemsize == 2
    return "eager rounds its coordinates to 16 bits at every step" if is_narrow else None


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, refuses=_refuses_16_bits)
def grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    return from_channels_last(_sampled(to_channels_last(x), grid, mode, padding, corners))


def _sampled(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    """Channels-last."""
    x, grid, sizes = widen(x), widen(grid), x.shape[1:-1]
    batch = lax.broadcasted_iota(np.int64, grid.shape[:-1], 0)
    # The grid lists its coordinates from the last dimension to the first.
    axes = [_taps(grid[..., -1 - d], n, mode, padding, corners) for d, n in enumerate(sizes)]
    total = jnp.zeros((), x.dtype)
    for corner in itertools.product(*axes):
        inside, weight = jnp.ones(batch.shape, np.bool_), jnp.ones(batch.shape, x.dtype)
        for (at, factor), size in zip(corner, sizes, strict=True):
            inside, weight = inside & (at >= 0) & (at < size), weight * factor
        values = x.at[(batch, *(at.astype(np.int64) for at, _ in corner))].get(mode="clip")
        total += jnp.where(inside[..., None], values, 0) * weight[..., None]
    return total


@padding_rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample_padding(result: Operand, x: Operand, grid: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({x: [0, 1], grid: [0, *range(2, x.rank)]}, [range(x.rank)])


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, refuses=_refuses_16_bits)
def grid_sample_backward(
    grad: Array,
    x: Array,
    grid: Array,
    mode: int,
    padding: int,
    corners: bool,
    wanted: Sequence[bool],
) -> tuple[Array | None, Array]:
    sample = functools.partial(_sampled, mode=mode, padding=padding, corners=corners)
    grad_x, grad_grid = jax.vjp(sample, to_channels_last(x), grid)[1](widen(to_channels_last(grad)))
    return from_channels_last(grad_x) if wanted[0] else None, grad_grid


@padding_rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward_padding(
    result: Operand, grad: Operand, x: Operand, grid: Operand, *_: Any
) -> PaddingRule:
    points = [0, *range(2, x.rank)]
    operands = {grad: range(x.rank), x: [0, 1], grid: points}
    return PaddingRule(operands, [[0, 1], points], reduced=range(1, x.rank))
