"""Sorts. Unless it sorts plain integers, XLA:CPU compares through a function."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import sorting
from dynamo_xla.lowering.promotion import is_float, widen
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

_INT32 = np.iinfo(np.int32)
#: A sort has one thread. From this size on, two halves of the rows are sorted side by side.
_SHARED_SIZE = 1 << 14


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
