"""Attention to slots, one row at a time: a short sequence does not pay for a long neighbour."""

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering.ops import slots as portable
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.lowers(portable.attend_to_slots)
def attend(
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    ends: Array,
    mask: Array | None,
    scale: float | None,
) -> Array:
    if len(query) == 1:
        return portable.attend(query, keys, values, slots, ends, mask, scale)
    mask = lax.broadcast_to_rank(jnp.zeros(keys.shape[2], query.dtype) if mask is None else mask, 4)
    masks = jnp.broadcast_to(mask, (len(query), *mask.shape[1:]))

    def one_row(row: tuple[Array, ...]) -> Array:
        own_query, slot, end, own_mask = (each[None] for each in row)
        return portable.attend(own_query, keys, values, slot, end, own_mask, scale)[0]

    return lax.map(one_row, (query, slots, ends, masks))
