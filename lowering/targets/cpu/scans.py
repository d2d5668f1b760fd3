"""Cumulative sums in short blocks, each of which fits a vector register."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import scans
from dynamo_xla.lowering.ops.common import along
from dynamo_xla.lowering.promotion import accumulator, cast
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

_BLOCK = 8
_LARGE = 1 << 12


@CPU.replaces(scans.prefix_sum)
def prefix_sum(x: Array, axis: int) -> Array:
    length = x.shape[axis]
    if not isinstance(x.size, int) or x.size < _LARGE or length == 1 or x.dtype == np.bool_:
        return context.portable_form(scans.prefix_sum)(x, axis)
    count = -(-length // _BLOCK)
    blocks = materialize(_padded(x, axis, 0, count * _BLOCK - length))
    blocks = blocks.reshape(*x.shape[:axis], count, _BLOCK, *x.shape[axis + 1 :])
    # Each use has an array of its own, or XLA would store the terms for both.
    totals = functools.reduce(jnp.add, _terms(lax.optimization_barrier(blocks), axis + 1))
    before = _padded(prefix_sum(materialize(totals.squeeze(axis + 1)), axis), axis, 1, -1)
    y, places = (
        jnp.expand_dims(materialize(before), axis + 1),
        along(jnp.arange(_BLOCK), axis + 1, x.ndim + 1),
    )
    for place, term in enumerate(_terms(blocks, axis + 1)):
        y += jnp.where(places >= place, term, 0)
    flat = materialize(cast(y, x.dtype)).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return lax.slice_in_dim(flat, 0, length, axis=axis)


def _terms(blocks: Array, axis: int) -> list[Array]:
    wide = accumulator(blocks.dtype)
    return [cast(lax.index_in_dim(blocks, place, axis), wide) for place in range(_BLOCK)]


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    widths = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
