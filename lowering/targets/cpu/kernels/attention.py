"""Scaled dot-product attention, its gradients, and the server's KV cache."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.kernels import attention as kernel
from dynamo_xla.kernels import rotary as rotary_kernel
from dynamo_xla.kernels import slots as slots_kernel
from dynamo_xla.kernels.heads import MAX_FEATURES, Heads, Operands
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import common
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.rotary import rotary
from dynamo_xla.lowering.ops.slots import attend_to_slots, write_to_slots
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    eager_strides,
    is_worth,
    kernel_rule,
    takes,
    true_part,
)


def _has_heads_inside(position: int) -> bool:
    _, head, query, _ = eager_strides(position)
    return head < query


def _heads(x: Array, position: int) -> Heads:
    """Read in eager's order, the transposes around the op cancel."""
    return Heads.of(x, heads_inside=_has_heads_inside(position))


def _suits(query: Array, key: Array, value: Array) -> bool:
    fits = max(query.shape[3], value.shape[3]) <= MAX_FEATURES
    is_regular = key.shape[:3] == value.shape[:3] and query.shape[1] % key.shape[1] == 0
    # A tile of queries costs the same with fewer of them.
    return fits and is_regular and is_worth(8 * query.size * key.shape[2])


def _operands(
    first: int, query: Array, key: Array, value: Array, mask: Any, is_causal: bool, scale: Any
) -> Operands:
    """`first` is the query's position among the op's arguments."""
    (batch, heads, queries, features), (key_heads, keys) = query.shape, key.shape[1:3]
    if mask is not None:
        if (narrower := context.noted(mask, common.EXPANDED_FROM)) is not None:
            mask = narrower
        mask = lax.broadcast_to_rank(mask, 4)
        mask = Heads.of(jnp.broadcast_to(mask, (*mask.shape[:3], keys)))
    arrays = _heads(query, first), _heads(key, first + 1), _heads(value, first + 2)
    factor = 1 / math.sqrt(features) if scale is None else float(scale)
    sizes = batch, key_heads, heads // key_heads, queries, keys
    true = true_part(first, 0), true_part(first, 2), true_part(first + 1, 2)
    return Operands(*arrays, mask, bool(is_causal), factor, *sizes, true=true)


def _takes(query: Array, key: Array, value: Array, mask: Array | None) -> bool:
    is_plain = takes(query, key, value, mask) and query.dtype == key.dtype == value.dtype
    return is_plain and len(query) == len(key) and _suits(query, key, value)


@kernel_rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array] | None:
    if not _takes(query, key, value, attn_mask):
        return None
    given = _operands(0, query, key, value, attn_mask, is_causal, scale)
    return kernel.attention(given, heads_inside=_has_heads_inside(0))


@kernel_rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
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
) -> list[Array] | None:
    if not _takes(query, key, value, attn_mask):
        return None
    given = _operands(1, query, key, value, attn_mask, is_causal, scale)
    saved = _heads(grad, 0), _heads(out, 4), logsumexp
    return kernel.attention_backward(given, *saved, heads_inside=_has_heads_inside(1))


@kernel_rule(attend_to_slots)
def attend_to_cache(
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    ends: Array,
    mask: Array | None,
    scale: float | None,
) -> Array | None:
    if not (takes(query, mask) and _suits(query, keys, values)):
        return None
    given = _operands(0, query, keys, values, mask, False, scale)._replace(
        slots=jnp.clip(slots.astype(np.int64), 0, len(keys) - 1),
        ends=jnp.clip(ends.astype(np.int64), 0, keys.shape[2]),
    )
    return kernel.attention(given, heads_inside=_has_heads_inside(0))[0]


@kernel_rule(write_to_slots)
def write_to_cache(
    caches: Sequence[Array], news: Sequence[Array], slots: Array, positions: Array, ends: Array
) -> list[Array] | None:
    if not takes(*news) or len({(x.dtype, x.shape[1]) for x in news}) > 1:
        return None
    examples = nodes.example(context.current().node.args[1])
    heads = [
        Heads.of(new, heads_inside=example.stride(1) < example.stride(2))
        for new, example in zip(news, examples, strict=True)
    ]
    return slots_kernel.write_to_slots(caches, heads, slots, positions, ends)


@kernel_rule(rotary)
def rotated(x: Array, cos: Array, sin: Array) -> Array | None:
    return (
        rotary_kernel.rotary(x, cos, sin, heads_inside=_has_heads_inside(0)) if takes(x) else None
    )
