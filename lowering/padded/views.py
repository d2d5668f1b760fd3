"""Ops that give the same elements in another shape or order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from dynamo_xla.lowering.ops.common import aten, prims, reduction_axes, wrap_dim
from dynamo_xla.lowering.padded import sizes
from dynamo_xla.lowering.padded.arrays import Padded, taken
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    FREE,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    treats,
)


@treats(
    *(aten.view.default, aten._unsafe_view, aten.view_copy.default, prims.reshape),
    *(aten._reshape_alias, aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy),
    *(prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view),
)
def reshape(result: Operand, x: Operand, *shape: Any) -> Treatment:
    def lower(op: Lowering) -> Padded:
        return op[x].reshaped([op.result_size(dim) for dim in range(result.rank)])

    return Treatment({x: [FREE] * x.rank}, [[FREE] * result.rank], shapes=shape, lower=lower)


@treats(aten.permute, aten.permute_copy, prims.transpose)
def permute(result: Operand, x: Operand, dims: Sequence[int]) -> Treatment:
    order = [wrap_dim(dim, x.rank) for dim in dims]
    return Treatment({x: range(x.rank)}, [order], lower=lambda op: op[x].permuted(order))


@treats(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def transpose(result: Operand, x: Operand, first: int = 0, second: int = -1) -> Treatment:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    return permute(result, x, [{first: second, second: first}.get(d, d) for d in range(x.rank)])


@treats(prims.broadcast_in_dim)
def broadcast_in_dim(result: Operand, x: Operand, shape: Any, dims: Sequence[int]) -> Treatment:
    return Treatment({x: dims}, [range(result.rank)], shapes=shape)


@treats(aten.view_as_real, aten.view_as_real_copy, aten.view_as_complex, aten.view_as_complex_copy)
def as_other_numbers(result: Operand, x: Operand) -> Treatment:
    return Treatment({x: range(x.rank)}, [range(result.rank)])


@treats(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_dtype(result: Operand, x: Operand, dtype: Any) -> Treatment:
    labels = x.labels([-1], ORDERED)
    return Treatment({x: labels}, [labels])


@treats(aten.stack)
def stack(result: Operand, parts: Sequence[Operand], dim: int) -> Treatment:
    labels = [d for d in range(result.rank) if d != dim % result.rank]
    return Treatment(dict.fromkeys(parts, labels), [range(result.rank)])


@treats(aten.repeat)
def repeat(result: Operand, x: Operand, repeats: Sequence[Any]) -> Treatment:
    def lower(op: Lowering) -> Padded:
        axes = [()] * (result.rank - x.rank) + [*op[x].axes]
        pairs = zip(repeats, axes, strict=True)
        return Padded(op.plain(), tuple(sizes.merged([op.size(n), *axis]) for n, axis in pairs))

    return Treatment({x: [FREE] * x.rank}, [[FREE] * result.rank], shapes=repeats, lower=lower)


@treats(aten.flip, prims.rev)
def flip(result: Operand, x: Operand, dims: Sequence[int]) -> Treatment:
    dims = reduction_axes(dims, x.rank) if dims else ()

    def lower(op: Lowering) -> Any:
        array, padded = op[x].array, op[x].padded_dims(dims)
        for dim in padded:
            array = taken(array, dim, op[x].size(dim).true - 1 - jnp.arange(array.shape[dim]))
        return jnp.flip(array, [dim for dim in dims if dim not in padded])

    labels = x.labels(dims, ORDERED)
    return Treatment({x: labels}, [labels], lower=lower)


@treats(aten.roll)
def roll(result: Operand, x: Operand, shifts: Sequence[Any], dims: Sequence[int]) -> Treatment:
    def rolled(value: Padded, shift: Any, dim: int) -> Padded:
        size = value.size(dim)
        if not size.is_padded and isinstance(shift, int):
            return value.holding(jnp.roll(value.array, shift, dim))
        return value.holding(taken(value.array, dim, (jnp.arange(size.extent) - shift) % size.true))

    def lower(op: Lowering) -> Padded:
        value, shape = op[x], [op.result_size(dim) for dim in range(x.rank)]
        if not dims or not x.rank:
            flat = value.reshaped([sizes.product(shape)]).compact()
            return rolled(flat, op.true(shifts[0]), 0).reshaped(shape)
        for shift, dim in zip(shifts, dims, strict=True):
            value = rolled(value, op.true(shift), dim % x.rank)
        return value

    labels = x.labels(dims, ORDERED)
    return Treatment({x: labels}, [labels], shapes=shifts, lower=lower)


def _beside_the_diagonal(x: Operand, first: int, second: int) -> tuple[Any, Any]:
    labels = x.labels([first, second], ORDERED)
    return labels, [*(label for label in labels if label != ORDERED), ORDERED]


@treats(aten.diagonal.default, aten.diagonal_copy)
def diagonal(result: Operand, x: Operand, offset: Any, first: int, second: int) -> Treatment:
    whole, part = _beside_the_diagonal(x, first, second)
    return Treatment({x: whole}, [part])


@treats(aten.diagonal_scatter)
def diagonal_scatter(
    result: Operand, x: Operand, source: Operand, offset: Any, first: int, second: int
) -> Treatment:
    whole, part = _beside_the_diagonal(x, first, second)
    return Treatment({x: whole, source: part}, [whole])


@treats(aten.unfold, aten.unfold_copy)
def unfold(result: Operand, x: Operand, dim: int, *_: Any) -> Treatment:
    labels = x.labels([dim], ORDERED)
    return Treatment({x: labels}, [[*labels, EXACT]])


@treats(aten.unfold_backward)
def unfold_backward(result: Operand, grad: Operand, shape: Any, dim: int, *_: Any) -> Treatment:
    labels = result.labels([dim], ORDERED)
    return Treatment({grad: [*labels, EXACT]}, [labels], mixed=[ORDERED], shapes=shape)
