"""A KV cache that many sequences share, each in a slot of its own: writes, reads and attention.

A cache is [slot, head, position, feature], and may hold the bits of 16-bit floats as int16.
Row `b` of a batch is in `slots[b]`, and has `ends[b]` positions there. These ops are only traced.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.attention import by_key_head, by_query_head
from dynamo_xla.lowering.ops.common import traced_op
from dynamo_xla.lowering.ops.scatter import in_place
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

_BLOCK = 128


write_to_slots = traced_op(
    "write_to_slots(Tensor[] caches, Tensor[] news, Tensor slots, Tensor positions, Tensor ends)"
    " -> Tensor[]",
    lambda caches, *_: [*map(torch.empty_like, caches)],
)
read_slots = traced_op(
    "read_slots(Tensor cache, Tensor slots, Tensor ends, ScalarType dtype) -> Tensor",
    lambda cache, slots, ends, dtype: cache.new_empty(len(slots), *cache.shape[1:], dtype=dtype),
)
write_states = traced_op(
    "write_states(Tensor states, Tensor new, Tensor slots, Tensor ends) -> Tensor",
    lambda states, *_: torch.empty_like(states),
)
attend_to_slots = traced_op(
    "attend_to_slots(Tensor query, Tensor keys, Tensor values, Tensor slots, Tensor ends,"
    " Tensor? mask, float? scale) -> Tensor",
    lambda query, keys, values, *_: query.new_empty(*query.shape[:3], values.shape[3]),
)


@lowers(write_to_slots)
def write(
    caches: Sequence[Array], news: Sequence[Array], slots: Array, positions: Array, ends: Array
) -> list[Array]:
    """Write [row, head, token, feature] at `positions`. Those from `ends` on are left out."""
    heads, length = caches[0].shape[1:3]
    kept = jnp.where(positions < ends[:, None], positions, length)
    places = slots[:, None, None], jnp.arange(heads)[:, None], kept[:, None]
    return [
        in_place(cache.at[places].set(new.view(cache.dtype), mode="drop"))
        for cache, new in zip(caches, news, strict=True)
    ]


@lowers(read_slots)
def read(cache: Array, slots: Array, ends: Array, dtype: Any) -> Array:
    """Each row's whole slot. The reader must mask what lies past `ends`."""
    return jnp.take(cache, slots, 0, mode="clip").view(context.result_dtype())


@lowers(write_states)
def write_whole(states: Array, new: Array, slots: Array, ends: Array) -> Array:
    """Replace the state in each row's slot, unless the row has no positions."""
    kept = jnp.where(ends > 0, slots, len(states))
    return in_place(states.at[kept].set(new.view(states.dtype), mode="drop"))


@lowers(attend_to_slots)
def attend(
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    ends: Array,
    mask: Array | None,
    scale: float | None,
) -> Array:
    """Attention that reads only the blocks in use, so one executable is fast at every length."""
    heads, length = keys.shape[1:3]
    size = min(_BLOCK, length)
    rows = by_key_head(query, heads) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    mask = jnp.zeros(length, rows.dtype) if mask is None else mask
    mask = by_key_head(lax.broadcast_to_rank(mask, 4), heads)

    def add_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = state
        start = jnp.minimum(index * size, length - size)  # the last may overlap the one before
        positions = start + jnp.arange(size)
        is_used = (positions >= index * size) & (positions < ends[:, None])

        def block(cache: Array) -> Array:
            sizes, zero = (1, heads, size, cache.shape[3]), jnp.zeros_like(start)
            parts = [lax.dynamic_slice(cache, (slot, zero, start, zero), sizes) for slot in slots]
            return widen(jnp.concatenate(parts).view(query.dtype))

        # What an earlier sequence has left behind may be NaN, and zero times NaN is NaN.
        used_values = jnp.where(is_used[:, None, :, None], block(values), 0)
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", rows, block(keys))
        scores += lax.dynamic_slice_in_dim(mask, start, size, 4)
        scores = jnp.where(is_used[:, None, None, None], scores, -np.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * decay + jnp.einsum("bhgqk,bhkd->bhgqd", weights, used_values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), out

    zeros = jnp.zeros((*rows.shape[:-1], 1), rows.dtype)
    out = jnp.zeros((*rows.shape[:-1], values.shape[-1]), rows.dtype)
    start = zeros + jnp.finfo(rows.dtype).min, zeros, out
    _, total, out = lax.fori_loop(0, -(-ends.max() // size), add_block, start)
    return by_query_head(out / jnp.where(total == 0, 1, total))
