"""Clamping, also to numbers that the tensor's type cannot hold."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from dynamo_xla.compat import modes
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.common import aten, maximum, minimum, pointwise
from dynamo_xla.lowering.promotion import for_compute


@functools.cache
def _eager_ignores_loose_bounds() -> bool:
    """Whether eager accepts a bound that the dtype cannot hold.

    Up to torch 2.14 it raises or wraps.
    """
    with modes.plain_torch():
        return not torch.zeros((), dtype=torch.uint8, device="cpu").clamp(-1).item()


def _bound(value: Any, *, is_lower: bool) -> Array:
    dtype, node = context.result_dtype(), context.current().node
    has_tensor_bounds = nodes.tensors_in(nodes.example([*node.args[1:], *node.kwargs.values()]))
    if has_tensor_bounds or not np.issubdtype(dtype, np.integer) or dtype.itemsize == 8:
        return for_compute(value)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if _eager_ignores_loose_bounds():
        fits = value <= high if is_lower else value >= low
        value = jnp.clip(value, low, high)
    else:
        fits = (value >= (low or -high)) & (value <= high)
    if isinstance(fits, jax.Array) or not fits:
        context.check(jnp.asarray(fits), RuntimeError, f"a bound is out of the range of {dtype}")
    return for_compute(value)


@pointwise(aten.clamp, aten.clamp_min)
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = for_compute(x)
    # Of two equal values the second is taken, so a negative zero in `x` stays.
    x = x if min is None else maximum(_bound(min, is_lower=True), x)
    return x if max is None else minimum(_bound(max, is_lower=False), x)


@pointwise(aten.clamp_max)
def clamp_max(x: Array, max: Any) -> Array:
    return clamp(x, None, max)


@pointwise(aten.hardtanh)
def hardtanh(x: Array, low: Any = -1, high: Any = 1) -> Array:
    return clamp(x, low, high)
