"""In what order, and at which point, XLA:CPU writes an array to memory.

Images stay channels-last (NHWC) from one convolution to the next. Rules return
`from_channels_last(y)`, and the ops in between compute on `to_channels_last` of their operands.
The transposes then meet in pairs, which XLA removes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import common, convolution, pad, shapes, slicing
from dynamo_xla.lowering.targets.cpu.target import CPU

#: Marks a barrier for `passes.constrain_marked_barriers`.
ROW_MAJOR = "row_major"


def materialize(x: Array) -> Array:
    """Force `x` into memory at this point, in row-major order.

    A barrier alone fixes only the point, so XLA would put off a transpose and fuse it into its
    reader. Alone, a transpose is copied in blocks; fused, it is up to ten times slower.
    """
    if x.ndim < 2 or context.current().partitioned:  # a constraint would gather the shards
        return lax.optimization_barrier(x)
    with set_xla_metadata(**{ROW_MAJOR: "true"}):
        return lax.optimization_barrier(x)


_NOTE, _COPY = "channels_last", "channels_last copy"
_LARGE = 1 << 14
#: The floats in a vector register.
_RUN = 8


def is_channels_last(x: Any) -> bool:
    return context.noted(x, _NOTE) is not None


def moved(x: Array) -> Array:
    """`x` in NHWC, without a copy of its own, for a loop that reads it once."""
    known = context.noted(x, _NOTE)
    return jnp.moveaxis(x, 1, -1) if known is None else known


@CPU.replaces(convolution.to_channels_last)
def to_channels_last(x: Array) -> Array:
    if is_channels_last(x) or not _is_worth_a_copy(x.size, x.shape[1], x.shape[0]):
        return moved(x)
    if context.noted(x, _COPY) is None:
        context.note(x, _COPY, materialize(jnp.moveaxis(lax.optimization_barrier(x), 1, -1)))
    return context.noted(x, _COPY)


@CPU.replaces(convolution.from_channels_last)
def from_channels_last(y: Array) -> Array:
    # The barrier is dead code, unless an op that knows nothing of this order reads the result.
    is_large = _is_worth_a_copy(y.size, y.shape[-1], y.shape[0])
    x = jnp.moveaxis(lax.optimization_barrier(y) if is_large else y, -1, 1)
    context.note(x, _NOTE, y)
    return x


def _is_worth_a_copy(size: Any, channels: Any, rows: Any) -> bool:
    """Whether a transpose should stand alone; see `materialize`."""
    return isinstance(size, int) and size >= _LARGE and 1 < channels < size // rows


def permuted(x: Array, order: Sequence[int]) -> Array:
    source, axes = x, [*order]
    if is_channels_last(x):
        source, axes = moved(x), [stored_axis(axis, x.ndim) for axis in order]
    result = lax.transpose(source, axes)
    if x.ndim > 2 and axes == [0, x.ndim - 1, *range(1, x.ndim - 1)]:
        context.note(result, _NOTE, source)
    return result


def stored_axis(axis: int, rank: int) -> int:
    return rank - 1 if axis == 1 else max(axis - 1, 0)


@CPU.replaces(common.reshaped)
def reshaped(x: Array, shape: Sequence[int]) -> Array:
    if is_channels_last(x) and len(shape) > 2 and tuple(shape[:2]) == x.shape[:2]:
        return from_channels_last(moved(x).reshape(shape[0], *shape[2:], shape[1]))
    return x.reshape(shape)


@CPU.replaces(common.across)
def pointwise(function: Callable[..., Array], operands: Sequence[Any]) -> Array:
    """Apply a broadcasting function, channels-last if an operand already is."""
    rank = max((x.ndim for x in operands if isinstance(x, jax.Array)), default=0)
    if rank < 3 or not any(is_channels_last(x) and x.ndim == rank for x in operands):
        return function(*operands)

    def aligned(x: Any) -> Any:
        if not isinstance(x, jax.Array) or x.ndim == 0:
            return x
        return moved(x if x.ndim == rank else lax.broadcast_to_rank(x, rank))

    return from_channels_last(function(*map(aligned, operands)))


def suits(x: Array) -> bool:
    """Whether an op that gathers pixels should work channels-last, even if that takes a copy."""
    has_long_runs = x.ndim > 3 and isinstance(x.shape[1], int) and x.shape[1] >= _RUN
    return is_channels_last(x) or has_long_runs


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
