"""Attention to a KV cache that many sequences share, each in a slot of its own.

It reads only the blocks that are in use, so one executable is fast at every length.
"""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from dynamo_xla.lowering.ops.attention import by_key_head, by_query_head
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

_BLOCK = 128


@torch.library.custom_op("dynamo_xla::attend_to_slots", mutates_args=())
def _in_torch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    ends: Tensor,
    mask: Tensor,
    scale: float | None,
) -> Tensor:
    """Row `b` attends to the first `ends[b]` positions of `keys[slots[b]]`. The mask is added.

    The cache may hold the bits of the query's dtype as integers.
    """
    unused = torch.arange(keys.shape[2]) >= ends.view(-1, 1, 1, 1)
    hidden = torch.where(unused, -math.inf, mask)
    keys, values = keys[slots].view(query.dtype), values[slots].view(query.dtype)
    return torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, hidden, scale=scale, enable_gqa=True
    )


attend_to_slots = torch.ops.dynamo_xla.attend_to_slots.default


@lowers(attend_to_slots)
def attend(
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    ends: Array,
    mask: Array,
    scale: float | None,
) -> Array:
    heads, length = keys.shape[1:3]
    size = min(_BLOCK, length)
    rows = by_key_head(query, heads) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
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
