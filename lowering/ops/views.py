"""Views, and the functional forms of writes through them. In XLA all of them are values."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import context, nodes, symbolic
from dynamo_xla.lowering.ops.common import (
    EXPANDED_FROM,
    aten,
    permuted,
    prims,
    reshaped,
    wrap_dim,
)
from dynamo_xla.lowering.padding.arrays import Padded
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    FREE,
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    broadcasting,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, is_complex, widen
from dynamo_xla.lowering.registry import lowers


@lowers(aten.alias, aten.detach, aten.lift_fresh, prims.view_of)
def alias(x: Array) -> Array:
    return x


padding_rule(aten.alias, aten.detach, aten.lift_fresh, prims.view_of)(broadcasting)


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


@padding_rule(
    *(aten.view.default, aten._unsafe_view, aten.view_copy.default, prims.reshape),
    *(aten._reshape_alias, aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy),
    *(prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view),
)
def reshape_padding(result: Operand, x: Operand, *shape: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Padded:
        return op[x].reshaped([op.result_size(dim) for dim in range(result.rank)])

    return PaddingRule({x: [FREE] * x.rank}, [[FREE] * result.rank], shapes=shape, lower=lower)


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(x: Array, dims: Sequence[int]) -> Array:
    return permuted(x, [wrap_dim(d, x.ndim) for d in dims])


@padding_rule(aten.permute, aten.permute_copy, prims.transpose)
def permute_padding(result: Operand, x: Operand, dims: Sequence[int]) -> PaddingRule:
    order = [wrap_dim(dim, x.rank) for dim in dims]
    return PaddingRule({x: range(x.rank)}, [order], lower=lambda op: op[x].permuted(order))


@lowers(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def transpose(x: Array, first: int = 0, second: int = -1) -> Array:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    return permuted(x, [{first: second, second: first}.get(d, d) for d in range(x.ndim)])


@padding_rule(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def transpose_padding(result: Operand, x: Operand, first: int = 0, second: int = -1) -> PaddingRule:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    return permute_padding(
        result, x, [{first: second, second: first}.get(d, d) for d in range(x.rank)]
    )


@lowers(aten.expand, aten.expand_copy)
def expand(x: Array, sizes: Sequence[int], *, implicit: bool = False) -> Array:
    expanded = jnp.broadcast_to(x, context.result_shape())
    if expanded is not x:
        context.note(expanded, EXPANDED_FROM, lax.broadcast_to_rank(x, expanded.ndim))
    return expanded


@padding_rule(aten.expand, aten.expand_copy)
def expand_padding(result: Operand, x: Operand, shape: Any, implicit: bool) -> PaddingRule:
    return broadcasting(result, x, shapes=shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(x: Array, shape: Sequence[int], dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, shape, dims)


@padding_rule(prims.broadcast_in_dim)
def broadcast_in_dim_padding(
    result: Operand, x: Operand, shape: Any, dims: Sequence[int]
) -> PaddingRule:
    return PaddingRule({x: dims}, [range(result.rank)], shapes=shape)


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    rows, columns = _diagonal_positions(context.result_shape()[-1], offset)
    return jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., rows, columns]


def _beside_the_diagonal(x: Operand, first: int, second: int) -> tuple[Any, Any]:
    labels = x.labels([first, second], ORDERED)
    return labels, [*(label for label in labels if label != ORDERED), ORDERED]


@padding_rule(aten.diagonal.default, aten.diagonal_copy)
def diagonal_padding(
    result: Operand, x: Operand, offset: Any, first: int, second: int
) -> PaddingRule:
    whole, part = _beside_the_diagonal(x, first, second)
    return PaddingRule({x: whole}, [part])


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    rows, columns = _diagonal_positions(source.shape[-1], offset)
    moved = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    written = moved.at[..., rows, columns].set(cast(source, x.dtype))
    return jnp.moveaxis(written, (-2, -1), (dim1, dim2))


@padding_rule(aten.diagonal_scatter)
def diagonal_scatter_padding(
    result: Operand, x: Operand, source: Operand, offset: Any, first: int, second: int
) -> PaddingRule:
    whole, part = _beside_the_diagonal(x, first, second)
    return PaddingRule({x: whole, source: part}, [whole])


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


@padding_rule(aten.unfold, aten.unfold_copy)
def unfold_padding(result: Operand, x: Operand, dim: int, *_: Any) -> PaddingRule:
    labels = x.labels([dim], ORDERED)
    return PaddingRule({x: labels}, [[*labels, EXACT]])


@lowers(aten.unfold_backward)
def unfold_backward(grad: Array, sizes: Sequence[int], dim: int, size: int, step: int) -> Array:
    """Add up overlapping windows.

    A write through the view reaches its base this way, so any dtype may come.
    """
    if not sizes:
        return jnp.sum(grad, dtype=grad.dtype)
    dim %= len(sizes)
    positions = step * jnp.arange(grad.shape[dim])[:, None] + jnp.arange(size)
    windows = jnp.moveaxis(widen(grad), -1, dim + 1)
    slots = jnp.zeros(sizes, windows.dtype).at[(slice(None),) * dim + (positions,)]
    return slots.max(windows) if grad.dtype == np.bool_ else slots.add(windows)


@padding_rule(aten.unfold_backward)
def unfold_backward_padding(
    result: Operand, grad: Operand, shape: Any, dim: int, *_: Any
) -> PaddingRule:
    labels = result.labels([dim], ORDERED)
    return PaddingRule({grad: [*labels, EXACT]}, [labels], reduced=[ORDERED], shapes=shape)


@lowers(aten._conj, aten._conj_copy, aten._conj_physical, prims.conj)
def conj(x: Array) -> Array:
    return jnp.conj(x)


lowers(aten._neg_view, aten._neg_view_copy)(jnp.negative)
lowers(prims.real)(jnp.real)
lowers(prims.imag)(jnp.imag)


padding_rule(aten._conj, aten._conj_copy, aten._conj_physical, prims.conj)(broadcasting)
padding_rule(aten._neg_view, aten._neg_view_copy, prims.real, prims.imag)(broadcasting)


@lowers(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@lowers(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@padding_rule(
    aten.view_as_real, aten.view_as_real_copy, aten.view_as_complex, aten.view_as_complex_copy
)
def complex_view_padding(result: Operand, x: Operand) -> PaddingRule:
    return PaddingRule({x: range(x.rank)}, [range(result.rank)])


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_dtype(x: Array, dtype: torch.dtype) -> Array:
    target = context.result_dtype()
    if x.ndim == 0 and (is_complex(x.dtype) or is_complex(target)):
        return x[None].view(target)[0]
    return x.view(target)


@padding_rule(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_dtype_padding(result: Operand, x: Operand, dtype: Any) -> PaddingRule:
    labels = x.labels([-1], ORDERED)
    return PaddingRule({x: labels}, [labels])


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
