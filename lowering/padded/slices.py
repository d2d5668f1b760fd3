"""Cutting, joining and padding along one dimension, where offsets depend on true sizes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import padding, views
from dynamo_xla.lowering.ops.common import across, along, aten, checked_index, prims
from dynamo_xla.lowering.padded.arrays import Padded, taken
from dynamo_xla.lowering.padded.sizes import Size
from dynamo_xla.lowering.padded.treatment import ORDERED, Lowering, Operand, Treatment, treats
from dynamo_xla.lowering.promotion import cast


def _start(start: Any, size: Size) -> Any:
    """An int if it is the same in every call."""
    if start is None:
        return 0
    if isinstance(start, int) and (start >= 0 or not size.is_padded):
        return min(max(start + size.extent if start < 0 else start, 0), size.extent)
    return jnp.clip(jnp.where(start < 0, start + size.true, start), 0, size.true)


def _position(index: Any, size: Size) -> Any:
    if isinstance(index, int):  # guards keep it in range
        return index + size.true if index < 0 else index
    return checked_index(index, size.true, IndexError, wraps=True)


def _window(x: Array, dim: int, start: Any, count: Size, step: int = 1) -> Array:
    span = max((count.extent - 1) * step + 1, 0)
    if isinstance(start, int):
        return views.sliced(x, start, start + span, step, dim)
    if count.is_padded:  # its junk may reach past the end, where XLA would move the whole slice
        return taken(x, dim, start + step * jnp.arange(count.extent))
    return views.sliced(lax.dynamic_slice_in_dim(x, start, span, dim), 0, span, step, dim)


def _fits(start: Any, count: Size, step: int, extent: int) -> bool:
    """Whether a part ends within `extent` positions, padding and all."""
    if not isinstance(start, int):
        return not count.is_padded
    return start + (count.extent - 1) * step < extent


def _spread(part: Padded, dim: int, start: Any, step: int, extent: int) -> tuple[Array, Array]:
    """For each of `extent` positions: whether an element of `part` lands there, and which."""
    offset = jnp.arange(extent) - start
    lands = (offset >= 0) & (offset % step == 0) & (offset // step < part.size(dim).true)
    return along(lands, dim, part.array.ndim), taken(part.array, dim, offset // step)


@treats(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(result: Operand, x: Operand, dim: int, start: Any, end: Any, step: Any) -> Treatment:
    dim %= x.rank

    def lower(op: Lowering) -> Array:
        first = _start(op.true(start), op[x].size(dim))
        return _window(op[x].array, dim, first, op.result_size(dim), op.true(step))

    labels = x.labels([dim], ORDERED)
    return Treatment({x: labels}, [labels], lower=lower)


@treats(aten.slice_scatter)
def slice_scatter(
    result: Operand, x: Operand, part: Operand, dim: int, start: Any, end: Any, step: Any
) -> Treatment:
    dim %= x.rank

    def lower(op: Lowering) -> Array:
        first, count = _start(op.true(start), op[x].size(dim)), op[part].size(dim)
        whole = op[x].array
        op[part] = cast(op[part].array, whole.dtype)
        if not _fits(first, count, op.true(step), whole.shape[dim]):
            return jnp.where(*_spread(op[part], dim, first, op.true(step), whole.shape[dim]), whole)
        if (is_true := op[part].validity([dim])) is not None:
            old = _window(whole, dim, first, count, op.true(step))
            op[part] = jnp.where(is_true, op[part].array, old)
        return op.plain(start=first)

    labels = x.labels([dim], ORDERED)
    return Treatment({x: labels, part: labels}, [labels], lower=lower)


@treats(aten.slice_backward)
def slice_backward(
    result: Operand, grad: Operand, shape: Any, dim: int, start: Any, end: Any, step: Any
) -> Treatment:
    dim %= grad.rank

    def lower(op: Lowering) -> Array:
        size = op.result_size(dim)
        first = _start(op.true(start), size)
        if not _fits(first, op[grad].size(dim), op.true(step), size.extent):
            return jnp.where(*_spread(op[grad], dim, first, op.true(step), size.extent), 0)
        op[grad] = op[grad].masked([dim], 0)
        return op.plain(start=first)

    labels = grad.labels([dim], ORDERED)
    return Treatment({grad: labels}, [labels], shapes=[shape, start, end], lower=lower)


def _without(whole: Operand, dim: int) -> tuple[Any, Any]:
    labels = whole.labels([dim], ORDERED)
    return labels, [label for label in labels if label != ORDERED]


@treats(aten.select.int, aten.select_copy.int)
def select(result: Operand, x: Operand, dim: int, index: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        at = _position(op.true(index), op[x].size(dim))
        take = lax.index_in_dim if isinstance(at, int) else lax.dynamic_index_in_dim
        return take(op[x].array, at, dim % x.rank, keepdims=False)

    whole, part = _without(x, dim)
    return Treatment({x: whole}, [part], checked=(), lower=lower)


@treats(aten.select_scatter)
def select_scatter(result: Operand, x: Operand, source: Operand, dim: int, index: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        return op.plain(index=_position(op.true(index), op[x].size(dim)))

    whole, part = _without(x, dim)
    return Treatment({x: whole, source: part}, [whole], checked=(), lower=lower)


@treats(aten.select_backward)
def select_backward(result: Operand, grad: Operand, shape: Any, dim: int, index: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        return op.plain(index=_position(op.true(index), op.result_size(dim)))

    whole, part = _without(result, dim)
    return Treatment({grad: part}, [whole], checked=(), shapes=shape, lower=lower)


@treats(aten.unbind.int, aten.unbind_copy.int)
def unbind(result: Operand, x: Operand, dim: int) -> Treatment:
    return Treatment({x: x.labels([dim])}, [_without(x, dim)[1]])


@treats(
    *(aten.split.Tensor, aten.split_with_sizes, aten.split_copy, aten.split_with_sizes_copy),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
def split(result: Operand, x: Operand, lengths: Any, dim: int) -> Treatment:
    dim %= x.rank

    def lower(op: Lowering) -> list[Array]:
        parts, start = [], 0
        for example in nodes.example(result.node):
            count = op.size(example.shape[dim])
            parts.append(_window(op[x].array, dim, start, count))
            start += count.true
        return parts

    labels = x.labels([dim], ORDERED)
    return Treatment({x: labels}, [labels], shapes=lengths, lower=lower)


@treats(aten.cat.default, prims.cat)
def cat(result: Operand, parts: Sequence[Operand], dim: int) -> Treatment:
    dim %= result.rank
    parts = [part for part in parts if part.rank == result.rank]  # torch skips empty vectors

    def lower(op: Lowering) -> Array:
        joined, start = op.plain(), 0
        for part in parts:
            if not isinstance(start, int):  # it moves up, over the junk of the ones before it
                array = cast(op[part].array, joined.dtype)
                joined = lax.dynamic_update_slice_in_dim(joined, array, start, dim)
            start += op[part].size(dim).true
        return joined

    labels = result.labels([dim], ORDERED)
    return Treatment(dict.fromkeys(parts, labels), [labels], lower=lower)


@treats(aten.constant_pad_nd)
def constant_pad(result: Operand, x: Operand, pad: Sequence[Any], value: Any) -> Treatment:
    pairs = zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False)
    changed = {dim: (before, after) for dim, before, after in pairs if (before, after) != (0, 0)}

    def lower(op: Lowering) -> Array:
        fill = cast(op.true(value), context.result_dtype())
        padded, widths = op[x], [(0, 0)] * x.rank
        for dim, (before, after) in changed.items():
            first, size = op.true(before), op.result_size(dim)
            if isinstance(first, int):
                widths[dim] = first, size.extent - first - padded.size(dim).extent
                is_cropped = isinstance(after, int) and after <= 0
                padded = padded.holding(padded.masked([dim] * (not is_cropped), fill))
            else:
                moved = across(jnp.where, [*_spread(padded, dim, first, 1, size.extent), fill])
                axes = (*padded.axes[:dim], op.result_axes[dim], *padded.axes[dim + 1 :])
                padded = Padded(moved, axes)
        return padding.padded(padded.array, fill, widths)

    labels = x.labels(changed, ORDERED)
    return Treatment({x: labels}, [labels], shapes=pad, lower=lower)
