"""Joining, repeating and reordering."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten, prims, reduction_axes
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import lowers


@lowers(aten.cat.default, prims.cat)
def cat(parts: Sequence[Array], dim: int = 0) -> Array:
    dtype, rank = context.result_dtype(), context.result_example().dim()
    # torch skips one-dimensional empty tensors, whatever the rank of the others.
    parts = [cast(part, dtype) for part in parts if part.ndim == rank]
    return joined(parts, dim % rank)


@context.building_block
def joined(parts: Sequence[Array], axis: int) -> Array:
    return lax.concatenate(parts, axis)


@lowers(aten.stack)
def stack(parts: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([cast(part, context.result_dtype()) for part in parts], dim)


@lowers(aten.flip, prims.rev)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, reduction_axes(dims, x.ndim)) if dims else x


@lowers(aten.roll)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    if x.ndim == 0:
        return x
    return jnp.roll(x, tuple(shifts), tuple(dims)) if dims else jnp.roll(x, shifts[0])


@lowers(aten.repeat)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, tuple(repeats))


@lowers(aten.repeat_interleave.Tensor, refuses=lambda node: _needs_output_size(node.kwargs))
def repeat_interleave(repeats: Array, *, output_size: int) -> Array:
    context.check(repeats >= 0, RuntimeError, "repeats can not be negative")
    context.check(
        jnp.sum(repeats) == output_size, RuntimeError, "output_size is not the sum of repeats"
    )
    return jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=output_size)


def _needs_output_size(options: dict) -> str | None:
    return "its output shape depends on the data" if options.get("output_size") is None else None
