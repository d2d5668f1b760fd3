"""Keeping images channels-last from one convolution to the next.

XLA:CPU convolves channels-last, and would transpose before and after every convolution. Rules
return `from_channels_last(y)` instead, and the ops in between compute on `to_channels_last` of
their operands. The transposes then meet in pairs, which XLA removes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import convolution
from dynamo_xla.lowering.targets.cpu.target import CPU

_NOTE = "channels_last"


def is_channels_last(x: Any) -> bool:
    return context.noted(x, _NOTE) is not None


@CPU.replaces(convolution.to_channels_last)
def to_channels_last(x: Array) -> Array:
    stored = context.noted(x, _NOTE)
    return jnp.moveaxis(x, 1, -1) if stored is None else stored


@CPU.replaces(convolution.from_channels_last)
def from_channels_last(stored: Array) -> Array:
    x = jnp.moveaxis(stored, -1, 1)
    context.note(x, _NOTE, stored)
    return x


def pointwise(function: Callable[..., Array], operands: Sequence[Any]) -> Array:
    """Apply a broadcasting function, channels-last if an operand already is."""
    rank = max((x.ndim for x in operands if isinstance(x, jax.Array)), default=0)
    if rank < 3 or not any(is_channels_last(x) and x.ndim == rank for x in operands):
        return function(*operands)

    def moved(x: Any) -> Any:
        if not isinstance(x, jax.Array) or x.ndim == 0:
            return x
        return to_channels_last(x if x.ndim == rank else jax.lax.broadcast_to_rank(x, rank))

    return from_channels_last(function(*map(moved, operands)))
