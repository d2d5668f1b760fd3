"""Views, and the functional forms of writes through them. In XLA all of them are values."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.compat import meta, symints
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import context, nodes, size_arithmetic, symbolic
from dynamo_xla.lowering.ops.common import aten, checked_index, prims, wrap_dim
from dynamo_xla.lowering.promotion import cast, is_complex, widen
from dynamo_xla.lowering.registry import lowers

EXPANDED_FROM = "expanded from"


@lowers(aten.alias, aten.detach, aten.lift_fresh, prims.view_of)
def alias(x: Array) -> Array:
    return x


@context.building_block
def reshaped(x: Array, shape: Sequence[int]) -> Array:
    return x.reshape(shape)


def _reshaped(x: Array) -> Array:
    return reshaped(x, context.result_shape())


@lowers(aten.view.default, aten._unsafe_view, aten.view_copy.default, prims.reshape)
def view(x: Array, size: Sequence[int]) -> Array:
    return _reshaped(x)


@lowers(aten._reshape_alias)
def reshape_alias(x: Array, size: Sequence[int], stride: Sequence[int]) -> Array:
    return _reshaped(x)


@lowers(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy, prims.squeeze)
def squeeze_or_unsqueeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    return _reshaped(x)


@lowers(prims.split_dim)
def split_dim(x: Array, dim: int, outer_length: int) -> Array:
    return _reshaped(x)


@lowers(prims.collapse, prims.collapse_view)
def collapse(x: Array, start: int, end: int) -> Array:
    return _reshaped(x)


@context.building_block
def permuted(x: Array, order: Sequence[int]) -> Array:
    return lax.transpose(x, order)


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(x: Array, dims: Sequence[int]) -> Array:
    return permuted(x, [wrap_dim(d, x.ndim) for d in dims])


@lowers(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def transpose(x: Array, first: int = 0, second: int = -1) -> Array:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    return permuted(x, [{first: second, second: first}.get(d, d) for d in range(x.ndim)])


@lowers(aten.expand, aten.expand_copy)
def expand(x: Array, sizes: Sequence[int], *, implicit: bool = False) -> Array:
    expanded = jnp.broadcast_to(x, context.result_shape())
    if expanded is not x:
        context.note(expanded, EXPANDED_FROM, lax.broadcast_to_rank(x, expanded.ndim))
    return expanded


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(x: Array, shape: Sequence[int], dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, shape, dims)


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


@context.building_block
def sliced(x: Array, start: int, stop: int, step: int, axis: int) -> Array:
    return lax.slice_in_dim(x, start, stop, step, axis)


@context.building_block
def written_values(values: Array) -> Array:
    """What is about to be written into an array that it may have been read from."""
    return values


@lowers(aten.slice_scatter, runtime=("start", "end"))
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return _write_slice(x, written_values(source), dim, start, step)


def _write_slice(x: Array, source: Array, dim: int, start: Any, step: int = 1) -> Array:
    dim %= x.ndim
    source, start = cast(source, x.dtype), _slice_start(start, x.shape[dim])
    if step != 1 or not size_arithmetic.surely_ordered(source.shape[dim], x.shape[dim]):
        index = start + step * jnp.arange(source.shape[dim])
        return x.at[(slice(None),) * dim + (index,)].set(source)
    if (ok := context.write_condition()) is not None:
        source = jnp.where(ok, source, lax.dynamic_slice_in_dim(x, start, source.shape[dim], dim))
    written = lax.dynamic_update_slice_in_dim(x, source, start, dim)
    context.note(written, "conditional", ok is not None)
    return written


@lowers(aten.slice_backward)
def slice_backward(
    grad: Array, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Array:
    if step == 1:
        return among_zeros(grad, sizes, dim % grad.ndim, _slice_start(start, sizes[dim]))
    return _write_slice(jnp.zeros(sizes, grad.dtype), grad, dim, start, step)


@context.building_block
def among_zeros(part: Array, sizes: Sequence[int], axis: int, start: Any) -> Array:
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


@lowers(aten.select_scatter, runtime=("index",))
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return _write_slice(
        x, jnp.expand_dims(written_values(source), dim), dim, _position(index, x.shape[dim])
    )


@lowers(aten.select_backward, runtime=("index",))
def select_backward(grad: Array, sizes: Sequence[int], dim: int, index: Any) -> Array:
    start = _position(index, sizes[dim])
    return among_zeros(jnp.expand_dims(grad, dim), sizes, dim % len(sizes), start)


@lowers(
    *(aten.split.Tensor, aten.split_with_sizes, aten.split_copy, aten.split_with_sizes_copy),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
)
def split(x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    count = len(context.current().node.meta[meta.EXAMPLE])
    ends = [0, *itertools.accumulate(context.result_shape(i)[dim] for i in range(count))]
    return [sliced(x, start, stop, 1, dim % x.ndim) for start, stop in itertools.pairwise(ends)]


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    rows, columns = _diagonal_positions(context.result_shape()[-1], offset)
    return jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., rows, columns]


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    rows, columns = _diagonal_positions(source.shape[-1], offset)
    moved = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    written = moved.at[..., rows, columns].set(cast(source, x.dtype))
    return jnp.moveaxis(written, (-2, -1), (dim1, dim2))


def _diagonal_positions(length: int, offset: int) -> tuple[Array, Array]:
    return jnp.arange(length) + max(-offset, 0), jnp.arange(length) + max(offset, 0)


@lowers(aten.unfold, aten.unfold_copy)
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return x[None][:size]
    dim %= x.ndim
    starts = step * jnp.arange((x.shape[dim] - size) // step + 1)
    return jnp.moveaxis(
        jnp.take(x, starts[:, None] + jnp.arange(size), dim, mode="clip"), dim + 1, -1
    )


@lowers(aten.unfold_backward)
def unfold_backward(grad: Array, sizes: Sequence[int], dim: int, size: int, step: int) -> Array:
    """Also how a write through the view reaches its base, so it takes any type."""
    if not sizes:
        return jnp.sum(grad, dtype=grad.dtype)
    dim %= len(sizes)
    positions = step * jnp.arange(grad.shape[dim])[:, None] + jnp.arange(size)
    windows = jnp.moveaxis(widen(grad), -1, dim + 1)
    slots = jnp.zeros(sizes, windows.dtype).at[(slice(None),) * dim + (positions,)]
    return slots.max(windows) if grad.dtype == np.bool_ else slots.add(windows)


@lowers(aten._conj, aten._conj_copy, aten._conj_physical, prims.conj)
def conj(x: Array) -> Array:
    return jnp.conj(x)


lowers(aten._neg_view, aten._neg_view_copy)(jnp.negative)
lowers(prims.real)(jnp.real)
lowers(prims.imag)(jnp.imag)


@lowers(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@lowers(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_dtype(x: Array, dtype: torch.dtype) -> Array:
    target = context.result_dtype()
    if x.ndim == 0 and (is_complex(x.dtype) or is_complex(target)):
        return x[None].view(target)[0]
    return x.view(target)


def _storage_layout(owner: torch.Tensor) -> Layout:
    """How the tensor that owns some memory lays out its elements."""
    shape, strides = ([*map(symints.size_hint, sizes)] for sizes in (owner.shape, owner.stride()))
    return Layout.strided(owner.dtype, shape, strides)


def _refuses_strided(node: Node) -> str | None:
    viewed = nodes.source_of(node)
    owner = nodes.example(nodes.view_root(viewed))
    layout = _storage_layout(owner)
    fills_storage = (
        layout.dense
        and not layout.expanded
        and symints.size_hint(owner.untyped_storage().nbytes()) == layout.nbytes
    )
    plain = nodes.example(viewed).dtype == owner.dtype and not nodes.example(viewed).is_conj()
    return None if fills_storage and plain else "it reads memory outside its input tensor"


def _storage_and_positions(sizes: Any, strides: Any, offset: Any) -> tuple[Array, Array]:
    """The current node's input as flat memory, and where the strided view lies in it."""
    trace = context.current()
    viewed = nodes.source_of(trace.node)
    owner = nodes.view_root(viewed)
    storage = lax.transpose(trace.values[owner], _storage_layout(nodes.example(owner)).order)
    if offset is None:
        offset = symbolic.size_value(nodes.example(viewed).storage_offset(), trace.sizes)
    positions = jnp.full(sizes, offset, np.int64)
    for dim, stride in enumerate(strides):
        positions += lax.broadcasted_iota(np.int64, tuple(sizes), dim) * stride
    return storage.ravel(), positions


@lowers(aten.as_strided, aten.as_strided_copy, prims.as_strided, refuses=_refuses_strided)
def as_strided(x: Array, sizes: Sequence[int], strides: Sequence[int], offset: Any = None) -> Array:
    storage, positions = _storage_and_positions(sizes, strides, offset)
    return storage[positions]


def _refuses_strided_write(node: Node) -> str | None:
    viewed = nodes.source_of(node)
    return "it writes through a view's strides" if nodes.is_view(viewed) else _refuses_strided(node)


@lowers(aten.as_strided_scatter, prims.as_strided_scatter, refuses=_refuses_strided_write)
def as_strided_scatter(
    x: Array, source: Array, sizes: Sequence[int], strides: Sequence[int], offset: Any = None
) -> Array:
    storage, positions = _storage_and_positions(sizes, strides, offset)
    order = _storage_layout(nodes.example(context.current().node.args[0])).order
    written = storage.at[positions].set(cast(source, x.dtype)).reshape([x.shape[d] for d in order])
    return lax.transpose(written, np.argsort(order).tolist())
