"""Slices, selections and splits, and the functional forms of writes through them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.compat import node_meta
from dynamo_xla.lowering import context, nodes, size_arithmetic
from dynamo_xla.lowering.ops.common import (
    along,
    aten,
    checked_index,
)
from dynamo_xla.lowering.padding.arrays import Padded, taken
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    Size,
)
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import lowers


def _slice_start(start: Any, size: Any) -> Any:
    if start is None:
        return 0
    if size_arithmetic.is_unknown(start):
        start = jnp.asarray(start)
        return jnp.where(start < 0, start + size, start)
    if isinstance(start, int) and isinstance(size, int):
        return min(max(start + size if start < 0 else start, 0), size)
    return jax.core.max_dim(start + size, 0) if start < 0 else start


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor, runtime=("start", "end"))
def slice_(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    dim %= x.ndim
    start = _slice_start(start, x.shape[dim])
    count = context.result_shape()[dim]
    span, is_static = (count - 1) * step + 1, not isinstance(start, jax.Array)
    if not size_arithmetic.surely_ordered(0, span, x.shape[dim] - (start if is_static else 0)):
        return jnp.take(x, start + step * jnp.arange(count), dim, mode="clip")
    if not is_static:
        x, start = lax.dynamic_slice_in_dim(x, start, span, dim), 0
    return sliced(x, start, start + span, step, dim)


def _true_start(start: Any, size: Size) -> Any:
    """A slice's start, wrapped and clamped to the true size. It is an int if no call changes it."""
    if start is None:
        return 0
    if isinstance(start, int) and (start >= 0 or not size.is_padded):
        return min(max(start + size.extent if start < 0 else start, 0), size.extent)
    return jnp.clip(jnp.where(start < 0, start + size.true, start), 0, size.true)


def _window(x: Array, dim: int, start: Any, count: Size, step: int = 1) -> Array:
    span = max((count.extent - 1) * step + 1, 0)
    if isinstance(start, int):
        return sliced(x, start, start + span, step, dim)
    if count.is_padded:  # its padding may reach past the end, where XLA would move the whole slice
        return taken(x, dim, start + step * jnp.arange(count.extent))
    return sliced(lax.dynamic_slice_in_dim(x, start, span, dim), 0, span, step, dim)


@padding_rule(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_padding(
    result: Operand, x: Operand, dim: int, start: Any, end: Any, step: Any
) -> PaddingRule:
    dim %= x.rank

    def lower(op: PaddedOp) -> Array:
        first = _true_start(op.true(start), op[x].size(dim))
        return _window(op[x].array, dim, first, op.result_size(dim), op.true(step))

    labels = x.labels([dim], ORDERED)
    return PaddingRule({x: labels}, [labels], lower=lower)


@context.building_block
def sliced(x: Array, start: int, stop: int, step: int, axis: int) -> Array:
    return lax.slice_in_dim(x, start, stop, step, axis)


@context.building_block
def written_values(values: Array, target: Array) -> Array:
    """Mark values that are about to be written into an array that they may have been read from."""
    return values


@lowers(aten.slice_scatter, runtime=("start", "end"))
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return _write_slice(x, written_values(source, x), dim, start, step)


def _fits(start: Any, count: Size, step: int, extent: int) -> bool:
    """Whether a part ends within `extent` positions, padding and all."""
    if not isinstance(start, int):
        return not count.is_padded
    return start + (count.extent - 1) * step < extent


def spread_part(part: Padded, dim: int, start: Any, step: int, extent: int) -> tuple[Array, Array]:
    """For each of `extent` positions: whether an element of `part` lands there, and which."""
    offset = jnp.arange(extent) - start
    lands = (offset >= 0) & (offset % step == 0) & (offset // step < part.size(dim).true)
    return along(lands, dim, part.array.ndim), taken(part.array, dim, offset // step)


@padding_rule(aten.slice_scatter)
def slice_scatter_padding(
    result: Operand, x: Operand, part: Operand, dim: int, start: Any, end: Any, step: Any
) -> PaddingRule:
    dim %= x.rank

    def lower(op: PaddedOp) -> Array:
        first, count = _true_start(op.true(start), op[x].size(dim)), op[part].size(dim)
        whole = op[x].array
        op[part] = cast(op[part].array, whole.dtype)
        if not _fits(first, count, op.true(step), whole.shape[dim]):
            return jnp.where(
                *spread_part(op[part], dim, first, op.true(step), whole.shape[dim]), whole
            )
        if (is_true := op[part].validity([dim])) is not None:
            old = _window(whole, dim, first, count, op.true(step))
            op[part] = jnp.where(is_true, op[part].array, old)
        return op.plain(start=first)

    labels = x.labels([dim], ORDERED)
    return PaddingRule({x: labels, part: labels}, [labels], lower=lower)


def _write_slice(x: Array, source: Array, dim: int, start: Any, step: int = 1) -> Array:
    dim %= x.ndim
    source, start = cast(source, x.dtype), _slice_start(start, x.shape[dim])
    if step != 1 or not size_arithmetic.surely_ordered(source.shape[dim], x.shape[dim]):
        index = start + step * jnp.arange(source.shape[dim])
        return x.at[(slice(None),) * dim + (index,)].set(source)
    if (ok := context.write_condition()) is not None:
        source = jnp.where(ok, source, lax.dynamic_slice_in_dim(x, start, source.shape[dim], dim))
    written = lax.dynamic_update_slice_in_dim(x, source, start, dim)
    context.note(written, context.CONDITIONAL, ok is not None)
    return written


@lowers(aten.slice_backward)
def slice_backward(
    grad: Array, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Array:
    if step == 1:
        return pad_with_zeros(grad, sizes, dim % grad.ndim, _slice_start(start, sizes[dim]))
    return _write_slice(jnp.zeros(sizes, grad.dtype), grad, dim, start, step)


@padding_rule(aten.slice_backward)
def slice_backward_padding(
    result: Operand, grad: Operand, shape: Any, dim: int, start: Any, end: Any, step: Any
) -> PaddingRule:
    dim %= grad.rank

    def lower(op: PaddedOp) -> Array:
        size = op.result_size(dim)
        first = _true_start(op.true(start), size)
        if not _fits(first, op[grad].size(dim), op.true(step), size.extent):
            return jnp.where(*spread_part(op[grad], dim, first, op.true(step), size.extent), 0)
        op[grad] = op[grad].masked([dim], 0)
        return op.plain(start=first)

    labels = grad.labels([dim], ORDERED)
    return PaddingRule({grad: labels}, [labels], shapes=[shape, start, end], lower=lower)


@context.building_block
def pad_with_zeros(part: Array, sizes: Sequence[int], axis: int, start: Any) -> Array:
    return _write_slice(jnp.zeros(sizes, part.dtype), part, axis, start)


def _position(index: Any, size: Any) -> Any:
    if isinstance(index, jax.Array):
        return checked_index(index, size, IndexError, wraps=True)
    return index + size if isinstance(index, int) and index < 0 else index


@lowers(aten.select.int, aten.select_copy.int, runtime=("index",))
def select(x: Array, dim: int, index: Any) -> Array:
    size, position = x.shape[dim], _position(index, x.shape[dim])
    if not size_arithmetic.surely_ordered(1, size):
        return jnp.take(x, jnp.asarray(position), dim, mode="clip")
    is_static = isinstance(index, int) and size_arithmetic.surely_ordered(0, position, size - 1)
    take = lax.index_in_dim if is_static else lax.dynamic_index_in_dim
    return take(x, position, dim % x.ndim, keepdims=False)


def _true_position(index: Any, size: Size) -> Any:
    if isinstance(index, int):  # guards keep it in range
        return index + size.true if index < 0 else index
    return checked_index(index, size.true, IndexError, wraps=True)


def _without(whole: Operand, dim: int) -> tuple[Any, Any]:
    labels = whole.labels([dim], ORDERED)
    return labels, [label for label in labels if label != ORDERED]


@padding_rule(aten.select.int, aten.select_copy.int)
def select_padding(result: Operand, x: Operand, dim: int, index: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        at = _true_position(op.true(index), op[x].size(dim))
        take = lax.index_in_dim if isinstance(at, int) else lax.dynamic_index_in_dim
        return take(op[x].array, at, dim % x.rank, keepdims=False)

    whole, part = _without(x, dim)
    return PaddingRule({x: whole}, [part], checked=(), lower=lower)


@lowers(aten.select_scatter, runtime=("index",))
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return _write_slice(
        x, jnp.expand_dims(written_values(source, x), dim), dim, _position(index, x.shape[dim])
    )


@padding_rule(aten.select_scatter)
def select_scatter_padding(
    result: Operand, x: Operand, source: Operand, dim: int, index: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        return op.plain(index=_true_position(op.true(index), op[x].size(dim)))

    whole, part = _without(x, dim)
    return PaddingRule({x: whole, source: part}, [whole], checked=(), lower=lower)


@lowers(aten.select_backward, runtime=("index",))
def select_backward(grad: Array, sizes: Sequence[int], dim: int, index: Any) -> Array:
    start = _position(index, sizes[dim])
    return pad_with_zeros(jnp.expand_dims(grad, dim), sizes, dim % len(sizes), start)


@padding_rule(aten.select_backward)
def select_backward_padding(
    result: Operand, grad: Operand, shape: Any, dim: int, index: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        return op.plain(index=_true_position(op.true(index), op.result_size(dim)))

    whole, part = _without(result, dim)
    return PaddingRule({grad: part}, [whole], checked=(), shapes=shape, lower=lower)


@lowers(
    *(aten.split.Tensor, aten.split_with_sizes, aten.split_copy, aten.split_with_sizes_copy),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
def split(x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    count = len(context.current().node.meta[node_meta.EXAMPLE])
    ends = [0, *itertools.accumulate(context.result_shape(i)[dim] for i in range(count))]
    return [sliced(x, start, stop, 1, dim % x.ndim) for start, stop in itertools.pairwise(ends)]


@padding_rule(
    *(aten.split.Tensor, aten.split_with_sizes, aten.split_copy, aten.split_with_sizes_copy),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
def split_padding(result: Operand, x: Operand, lengths: Any, dim: int) -> PaddingRule:
    dim %= x.rank

    def lower(op: PaddedOp) -> list[Array]:
        parts, start = [], 0
        for example in nodes.example(result.node):
            count = op.size(example.shape[dim])
            parts.append(_window(op[x].array, dim, start, count))
            start += count.true
        return parts

    labels = x.labels([dim], ORDERED)
    return PaddingRule({x: labels}, [labels], shapes=lengths, lower=lower)


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@padding_rule(aten.unbind.int, aten.unbind_copy.int)
def unbind_padding(result: Operand, x: Operand, dim: int) -> PaddingRule:
    return PaddingRule({x: x.labels([dim])}, [_without(x, dim)[1]])
