"""Reads and writes of parts of an array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context
from dynamo_xla.lowering.nodes import aten
from dynamo_xla.lowering.ops import indexing, pad, slicing
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(indexing.addressed)
def addressed(x: Array, at: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
    """One index for each element. Given several, XLA:CPU first writes out a table of them all."""
    is_small = isinstance(x.size, int) and x.size <= np.iinfo(np.int32).max
    if len(at) == 1 or not is_small or context.current().partitioned:
        return x, tuple(at)
    flat = at[0].astype(np.int32)
    for index, size in zip(at[1:], x.shape[1:], strict=False):
        flat = flat * size + index.astype(np.int32)
    return x.reshape(math.prod(x.shape[: len(at)]), *x.shape[len(at) :]), (materialize(flat),)


_PART, _SUM = "part among zeros", "sum of parts"
#: Fewer parts than this are padded and added in one loop.
_MANY_PARTS = 4


class _Part(NamedTuple):
    values: Array
    axis: int
    start: int


@CPU.replaces(slicing.pad_with_zeros)
def pad_with_zeros(part: Array, sizes: Sequence[int], axis: int, start: Any) -> Array:
    if not all(isinstance(number, int) for number in (start, sizes[axis], part.shape[axis])):
        return context.portable_form(slicing.pad_with_zeros)(part, sizes, axis, start)
    if part.shape[axis] == sizes[axis]:
        return part
    widths = [(0, 0)] * part.ndim
    widths[axis] = start, sizes[axis] - start - part.shape[axis]
    whole = pad.padded(part, jnp.zeros((), part.dtype), widths)
    if part.shape[axis] * _MANY_PARTS <= sizes[axis]:
        context.note(whole, _PART, _Part(part, axis, start))
    return whole


def added_in_place(node: Node, args: Any) -> Array | None:
    """The node's result, if it adds the gradient of a slice to others.

    A loop over time steps gives one full-sized gradient for each step, zero but for one slice.
    Adding those whole takes time that grows with the square of the length.
    """
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    total, term = args if context.noted(args[1], _PART) else args[::-1]
    first, part = context.noted(total, _PART), context.noted(term, _PART)
    if part is None or not (first or context.noted(total, _SUM)):
        return None
    if (total.shape, total.dtype) != (term.shape, term.dtype):
        return None
    total = _with(_with(jnp.zeros_like(total), first) if first else total, part)
    context.note(total, _SUM)
    return total


def _with(total: Array, part: _Part) -> Array:
    values, axis, start = part
    before = lax.slice_in_dim(total, start, start + values.shape[axis], axis=axis)
    after = before + jnp.where(values == 0, 0, values)  # -0.0 + 0.0 is 0.0
    after = slicing.written_values(after, total)
    written = lax.dynamic_update_slice_in_dim(total, after, start, axis)
    return lax.optimization_barrier(written)
