"""Scaled dot-product attention."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers


def by_key_head(x: Array, key_heads: int) -> Array:
    """[batch, head, ...] as [batch, key head, head in the group, ...]."""
    heads = x.shape[1]
    groups = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return widen(x).reshape(x.shape[0], *groups, *x.shape[2:])


def by_query_head(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])


def within_reach(queries: Any, key: Array, value: Array, mask: Any) -> tuple[Array, Array, Any]:
    """For causal attention. Later rows may be unwritten, and zero times NaN is NaN."""
    if not (isinstance(queries, int) and isinstance(key.shape[2], int)):
        return key, value, mask
    return key[:, :, :queries], value[:, :, :queries], None if mask is None else mask[..., :queries]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> list[Array]:
    """The result, and the logarithm of each query's total weight."""
    if is_causal:
        key, value, attn_mask = within_reach(query.shape[2], key, value, attn_mask)
    heads = key.shape[1]
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", by_key_head(query, heads), widen(key))
    scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if attn_mask is not None:
        scores += by_key_head(lax.broadcast_to_rank(attn_mask, 4), heads)
    if is_causal:
        visible = jnp.tri(query.shape[2], key.shape[2], dtype=np.bool_)
        scores = jnp.where(visible, scores, -np.inf)
    # A query that may attend to nothing gives zeros, as in eager.
    is_blind = jnp.all(scores == -np.inf, -1, keepdims=True)
    logsumexp = jax.nn.logsumexp(jnp.where(is_blind, 0, scores), -1, keepdims=True)
    logsumexp = jnp.where(is_blind, 0, logsumexp)
    out = jnp.einsum("bhgqk,bhkd->bhgqd", jnp.exp(scores - logsumexp), widen(value))
    return [by_query_head(out), by_query_head(logsumexp[..., 0])]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, ...]:
    def attend(q: Array, k: Array, v: Array) -> Array:
        return attention(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    return jax.vjp(attend, query, key, value)[1](widen(grad))
