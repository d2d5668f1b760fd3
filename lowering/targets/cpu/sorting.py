"""Sorts and selections. Unless it sorts plain integers, XLA:CPU compares through a function."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import reductions, sorting
from dynamo_xla.lowering.promotion import is_float, widen
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

_INT32 = np.iinfo(np.int32)
#: A sort has one thread. From this size on, two halves of the rows are sorted side by side.
_SHARED_SIZE = 1 << 14
#: From this length on, a row is searched in vectorised passes.
_LONG_ROW = 128
_WHOLE_NUMBERS_IN_FLOAT32 = 1 << 24


@CPU.replaces(sorting.argsort)
def argsort(x: Array, axis: int, descending: bool) -> Array:
    """A stable argsort: each value and its position are packed into one int64, and those are
    sorted.
    """
    is_small = isinstance(x.size, int) and 0 < x.size <= _INT32.max
    if not is_small or x.dtype.itemsize > 4 or x.dtype == np.uint32:
        return context.portable_form(sorting.argsort)(x, axis, descending)
    keys = jnp.moveaxis(_keys(x), axis, -1)
    packed = (~keys if descending else keys).astype(np.int64) << 32 | jnp.arange(keys.shape[-1])
    rows = materialize(packed).reshape(-1, keys.shape[-1])
    is_shared = x.size >= _SHARED_SIZE and len(rows) > 1 and not context.current().partitioned
    parts = [lax.sort(part, is_stable=False) for part in jnp.array_split(rows, 1 + is_shared)]
    return jnp.moveaxis(jnp.concatenate(parts).reshape(keys.shape) & _INT32.max, -1, axis)


def _keys(x: Array) -> Array:
    """32-bit integers in torch's order: both zeros alike, and every NaN last."""
    if not is_float(x.dtype):
        return x.astype(np.int32)
    bits = lax.bitcast_convert_type(widen(x).astype(np.float32), np.int32)
    magnitude = bits & _INT32.max
    is_nan = magnitude > np.float32(np.inf).view(np.int32)
    return jnp.where(is_nan, _INT32.max, jnp.where(bits < 0, -magnitude, magnitude))


def _has_long_rows(x: Array, axis: int) -> bool:
    is_large = isinstance(x.size, int) and x.size >= _SHARED_SIZE
    return is_large and x.shape[axis] >= _LONG_ROW and not context.current().partitioned


@CPU.replaces(sorting.top_k_indices)
def top_k_indices(x: Array, k: int) -> Array:
    """Find the `k` blocks with the largest maxima, and then the top `k` within those."""
    plain, length = context.portable_form(sorting.top_k_indices), x.shape[-1]
    if not (_has_long_rows(x, -1) and isinstance(k, int) and 0 < k * _LONG_ROW <= length):
        return plain(x, k)
    size = math.isqrt(length // k)
    keys = _in_total_order(x.view(np.int32))
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -length % size)]
    blocks = materialize(jnp.pad(keys, widths, constant_values=_INT32.min))
    blocks = blocks.reshape(*x.shape[:-1], -1, size)
    chosen = jnp.sort(plain(_in_total_order(blocks.max(-1)).view(np.float32), k))
    found = jnp.take_along_axis(blocks, chosen[..., None], -2, mode="clip")
    at = plain(_in_total_order(found).view(np.float32).reshape(*x.shape[:-1], -1), k)
    return jnp.take_along_axis(chosen, at // size, -1, mode="clip") * size + at % size


def _in_total_order(bits: Array) -> Array:
    """From a float's bits to an integer of the same rank, and back."""
    return bits ^ (bits >> 31) & _INT32.max


@CPU.replaces(reductions.argminmax)
def argminmax(locate: Callable[..., Array], x: Array, axis: int) -> Array:
    """Argmax or argmin as two plain max reductions. XLA does not vectorise a variadic reduction."""
    length = x.shape[axis]
    if not (is_float(x.dtype) and _has_long_rows(x, axis) and axis == x.ndim - 1):
        return locate(x, axis)
    if 2 * length > _WHOLE_NUMBERS_IN_FLOAT32:
        return locate(x, axis)
    x = lax.optimization_barrier(widen(x))
    peak = (jnp.max if locate is jnp.argmax else jnp.min)(x, axis, keepdims=True)
    from_end = (length - jnp.arange(length, dtype=np.int32)).astype(np.float32)
    # The first NaN beats all, and then the first that equals the peak.
    scores = jnp.where(jnp.isnan(x), from_end + length, jnp.where(x == peak, from_end, 0))
    return -lax.optimization_barrier(scores).max(axis).astype(np.int64) % length
