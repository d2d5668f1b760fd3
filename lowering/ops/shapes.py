"""Joining, repeating and reordering."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    prims,
    reduction_axes,
)
from dynamo_xla.lowering.padding.arrays import Padded, taken
from dynamo_xla.lowering.padding.rules import (
    FREE,
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    merged,
    size_product,
)
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import lowers


@lowers(aten.cat.default, prims.cat)
def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    dtype, rank = context.result_dtype(), context.result_example().dim()
    # torch skips one-dimensional empty tensors, whatever the rank of the others.
    parts = [cast(part, dtype) for part in parts if part.ndim == rank]
    return concatenate(parts, dim % rank)


@padding_rule(aten.cat.default, prims.cat)
def cat_padding(result: Operand, parts: Sequence[Operand], dim: int) -> PaddingRule:
    dim %= result.rank
    parts = [part for part in parts if part.rank == result.rank]  # torch skips empty vectors

    def lower(op: PaddedOp) -> Array:
        whole, start = op.plain(), 0
        for part in parts:
            if not isinstance(start, int):  # it moves up, over the padding of the ones before it
                array = cast(op[part].array, whole.dtype)
                whole = lax.dynamic_update_slice_in_dim(whole, array, start, dim)
            start += op[part].size(dim).true
        return whole

    labels = result.labels([dim], ORDERED)
    return PaddingRule(dict.fromkeys(parts, labels), [labels], lower=lower)


@context.building_block
def concatenate(parts: Sequence[Array], axis: int) -> Array:
    return lax.concatenate(parts, axis)


@lowers(aten.stack)
def stack(parts: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([cast(part, context.result_dtype()) for part in parts], dim)


@padding_rule(aten.stack)
def stack_padding(result: Operand, parts: Sequence[Operand], dim: int) -> PaddingRule:
    labels = [d for d in range(result.rank) if d != dim % result.rank]
    return PaddingRule(dict.fromkeys(parts, labels), [range(result.rank)])


@lowers(aten.flip, prims.rev)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, reduction_axes(dims, x.ndim)) if dims else x


@padding_rule(aten.flip, prims.rev)
def flip_padding(result: Operand, x: Operand, dims: Sequence[int]) -> PaddingRule:
    dims = reduction_axes(dims, x.rank) if dims else ()

    def lower(op: PaddedOp) -> Any:
        array, padded = op[x].array, op[x].padded_dims(dims)
        for dim in padded:
            array = taken(array, dim, op[x].size(dim).true - 1 - jnp.arange(array.shape[dim]))
        return jnp.flip(array, [dim for dim in dims if dim not in padded])

    labels = x.labels(dims, ORDERED)
    return PaddingRule({x: labels}, [labels], lower=lower)


@lowers(aten.roll)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    if x.ndim == 0:
        return x
    return jnp.roll(x, tuple(shifts), tuple(dims)) if dims else jnp.roll(x, shifts[0])


@padding_rule(aten.roll)
def roll_padding(
    result: Operand, x: Operand, shifts: Sequence[Any], dims: Sequence[int]
) -> PaddingRule:
    def rolled(value: Padded, shift: Any, dim: int) -> Padded:
        size = value.size(dim)
        if not size.is_padded and isinstance(shift, int):
            return value.holding(jnp.roll(value.array, shift, dim))
        return value.holding(taken(value.array, dim, (jnp.arange(size.extent) - shift) % size.true))

    def lower(op: PaddedOp) -> Padded:
        value, shape = op[x], [op.result_size(dim) for dim in range(x.rank)]
        if not dims or not x.rank:
            flat = value.reshaped([size_product(shape)]).compact()
            return rolled(flat, op.true(shifts[0]), 0).reshaped(shape)
        for shift, dim in zip(shifts, dims, strict=True):
            value = rolled(value, op.true(shift), dim % x.rank)
        return value

    labels = x.labels(dims, ORDERED)
    return PaddingRule({x: labels}, [labels], shapes=shifts, lower=lower)


@lowers(aten.repeat)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, tuple(repeats))


@padding_rule(aten.repeat)
def repeat_padding(result: Operand, x: Operand, repeats: Sequence[Any]) -> PaddingRule:
    def lower(op: PaddedOp) -> Padded:
        axes = [()] * (result.rank - x.rank) + [*op[x].axes]
        pairs = zip(repeats, axes, strict=True)
        return Padded(op.plain(), tuple(merged([op.size(n), *axis]) for n, axis in pairs))

    return PaddingRule({x: [FREE] * x.rank}, [[FREE] * result.rank], shapes=repeats, lower=lower)


@lowers(aten.repeat_interleave.Tensor, refuses=lambda node: _needs_output_size(node.kwargs))
def repeat_interleave(repeats: Array, *, output_size: int) -> Array:
    context.check(repeats >= 0, RuntimeError, "repeats can not be negative")
    context.check(
        jnp.sum(repeats) == output_size, RuntimeError, "output_size is not the sum of repeats"
    )
    return jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=output_size)


def _needs_output_size(options: dict) -> str | None:
    return "its output shape depends on the data" if options.get("output_size") is None else None
