"""Scaled dot-product attention. Long sequences go in bands of queries, so memory is linear."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.random import threefry
from dynamo_xla.lowering.padding.arrays import validity_of
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

#: The most scores that exist at once, unless a band would then have too few queries.
BAND_SCORES, _FEWEST_QUERIES = 1 << 27, 16


@dataclasses.dataclass(frozen=True)
class Attending:
    """The operands of one attention call.

    Arrays are [batch, head, position, feature]. Keys and values may have fewer heads.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None
    scale: float | None
    #: If causal: the position of the first query among the keys.
    first_query: Any = None
    dropout: float = 0.0
    seed: Array | None = None
    is_differentiated: bool = False
    #: The forward pass's output and logsumexp, if the gradients are to come from those.
    saved: tuple[Array, Array] | None = None

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def for_queries(self, select: Callable[[Array], Array]) -> "Attending":
        """With `select` applied to each array that has a row for every query."""
        bias = None if self.bias is None else lax.broadcast_to_rank(self.bias, 4)
        bias = bias if bias is None or bias.shape[2] == 1 else select(bias)
        saved = jax.tree.map(select, self.saved)
        return dataclasses.replace(self, query=select(self.query), bias=bias, saved=saved)


def by_key_head(x: Array, key_heads: int) -> Array:
    """[batch, head, ...] as [batch, key head, head in the group, ...]."""
    heads = x.shape[1]
    groups = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return widen(x).reshape(x.shape[0], *groups, *x.shape[2:])


def by_query_head(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])


def within_reach(queries: Any, key: Array, value: Array, mask: Any) -> tuple[Array, Array, Any]:
    """Drop the keys that no causal query sees. They may be unwritten, and zero times NaN is NaN."""
    if not (isinstance(queries, int) and isinstance(key.shape[2], int)):
        return key, value, mask
    return key[:, :, :queries], value[:, :, :queries], None if mask is None else mask[..., :queries]


def _kept(given: Attending, rows: Array) -> Array:
    """Dropout's mask. It depends on coordinates alone, so the backward pass can make it again."""
    batch, heads = given.query.shape[:2]
    planes = jnp.arange(batch * heads, dtype=np.uint32).reshape(batch, heads, 1, 1)
    rows, keys = rows.astype(np.uint32)[:, None], jnp.arange(given.key.shape[2], dtype=np.uint32)
    upper = planes + (rows >> 16 << 20) + (keys >> 16 << 26)
    assert given.seed is not None
    words = threefry(given.seed.astype(np.uint64), rows << 16 | keys & 0xFFFF, upper)[0]
    return words >> 8 >= round(given.dropout * 2**24)


def _from_saved(
    given: Attending, scores: Array, out: Array, logsumexp: Array
) -> tuple[Array, Array]:
    """Not the output, but a value whose gradients are those of eager's backward kernel.

    That takes the softmax from the saved logsumexp, with whatever was rounded away in it.
    """
    heads = given.key.shape[1]
    weights = jnp.exp(scores - by_key_head(logsumexp, heads)[..., None])
    mixed = jnp.einsum("bhgqk,bhkd->bhgqd", weights, given.value)
    return by_query_head(mixed) - by_query_head(weights).sum(-1, keepdims=True) * out, logsumexp


def _band(given: Attending, rows: Array) -> tuple[Array, Array]:
    """Attention for one band of queries, whose positions are `rows`."""
    heads, wide = given.key.shape[1], widen(given.query).dtype
    query = by_key_head(given.query, heads).astype(given.query.dtype)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", query, given.key, preferred_element_type=wide)
    scores *= given.factor
    if given.bias is not None:
        scores += by_key_head(given.bias, heads)
    if given.first_query is not None:
        is_visible = jnp.arange(scores.shape[-1]) <= (given.first_query + rows)[:, None]
        scores = jnp.where(is_visible, scores, -np.inf)
    if given.saved:
        return _from_saved(given, scores, *given.saved)
    # A query that may attend to nothing gives zeros, as in eager.
    peak = lax.stop_gradient(jnp.max(scores, -1, keepdims=True, initial=-np.inf))
    is_blind = peak == -np.inf
    peak = jnp.where(is_blind, 0, peak)
    # Not `exp(scores - logsumexp)`: beside a mask of the lowest float, the sum is rounded away.
    weights = jnp.exp(scores - peak)
    total = jnp.where(is_blind, 1, weights.sum(-1, keepdims=True))
    weights, logsumexp = weights / total, peak + jnp.log(total)
    if given.dropout:
        boost = 1 / (1 - given.dropout) if given.dropout < 1 else 0
        weights *= by_key_head(_kept(given, rows), heads) * boost
    weights = weights.astype(given.value.dtype)
    out = jnp.einsum("bhgqk,bhkd->bhgqd", weights, given.value, preferred_element_type=wide)
    return by_query_head(out), by_query_head(logsumexp[..., 0])


def _in_bands(given: Attending) -> tuple[Array, Array]:
    if given.bias is not None:
        given = dataclasses.replace(given, bias=lax.broadcast_to_rank(given.bias, 4))
    batch, heads, length, _ = given.query.shape
    per_query = batch * heads * given.key.shape[2]
    is_static = isinstance(per_query * length, int) and not context.current().partitioned
    if not is_static or per_query * length <= BAND_SCORES or length <= _FEWEST_QUERIES:
        return _band(given, jnp.arange(length))
    count = -(-length // max(BAND_SCORES // per_query, _FEWEST_QUERIES))
    size = -(-length // count)

    @jax.checkpoint
    def band(start: Array) -> tuple[Array, Array]:
        rows = jnp.minimum(start + jnp.arange(size), length - 1)  # the last is repeated, then cut
        return _band(given.for_queries(lambda x: jnp.take(x, rows, 2, mode="clip")), rows)

    def joined(bands: Array) -> Array:
        return jnp.moveaxis(bands, 0, 2).reshape(batch, heads, -1, *bands.shape[4:])[:, :, :length]

    return jax.tree.map(joined, lax.map(band, jnp.arange(count) * size))


@context.building_block
def attend(given: Attending) -> tuple[Array, Array]:
    """The attention output, and each query's logsumexp."""
    return _in_bands(given)


def gradients(given: Attending, grad: Array, of_bias: bool = False) -> Sequence[Array]:
    """The gradients of the query, key and value, and perhaps the bias.

    The softmax is recomputed.
    """
    names = ("query", "key", "value", "bias")[: 3 + of_bias]
    given = dataclasses.replace(given, is_differentiated=True)
    form: Callable[..., Any] = _in_bands if of_bias else attend

    def run(*arrays: Any) -> Array:
        return form(dataclasses.replace(given, **dict(zip(names, arrays, strict=True))))[0]

    out, pull_back = jax.vjp(run, *(getattr(given, name) for name in names))
    return pull_back(grad.astype(out.dtype))


def _attending(
    query: Array, key: Array, value: Array, is_causal: bool, mask: Array | None, scale: float | None
) -> Attending:
    if is_causal:
        key, value, mask = within_reach(query.shape[2], key, value, mask)
    return Attending(widen(query), widen(key), widen(value), mask, scale, 0 if is_causal else None)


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
) -> Sequence[Array]:
    return attend(_attending(query, key, value, is_causal, attn_mask, scale))


def _attention_labels(is_causal: bool, mask: Operand | None) -> tuple[Any, Any, Any]:
    """The padding labels of the queries, the keys and the mask."""
    query, key = (ORDERED, ORDERED) if is_causal else ("query", "key")
    scores = ["batch", EXACT, query, key]
    return ["batch", EXACT, query], ["batch", EXACT, key], scores[4 - mask.rank :] if mask else []


def _equal_lengths(query: Operand, key: Operand, value: Operand, mask: Operand | None) -> list[Any]:
    queries, keys, values = (x.example.shape[2] for x in (query, key, value))
    masked = [*zip(reversed(mask.example.shape), (keys, queries), strict=False)] if mask else []
    return [(values, keys), *masked]


def mask_padded_keys(
    op: PaddedOp, query: Operand, keys: Sequence[Operand], is_causal: bool, mask: Array | None
) -> Array | None:
    """Clears the padding in the keys and values, and returns a mask that hides it."""
    for each in keys:
        op[each] = op[each].masked([2], 0)
    axis = op[keys[0]].axes[2]
    is_true = validity_of([axis], [0])
    if is_true is None or (is_causal and mask is None and axis == op[query].axes[2]):
        return mask
    mask = jnp.zeros((1, 1), op[query].array.dtype) if mask is None else mask
    return jnp.where(is_true, mask, -np.inf)


@padding_rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention_padding(
    result: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float,
    is_causal: bool,
    mask: Operand | None,
    scale: Any,
) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        given = op[mask].array if mask else None
        return op.plain(attn_mask=mask_padded_keys(op, query, [key, value], is_causal, given))

    queries, keys, scores = _attention_labels(is_causal, mask)
    operands = {query: queries, key: keys, value: keys, mask: scores}
    return PaddingRule(
        operands, [queries], equal=_equal_lengths(query, key, value, mask), lower=lower
    )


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
    def run(q: Array, k: Array, v: Array) -> Array:
        given = _attending(q, k, v, is_causal, attn_mask, scale)
        return attend(dataclasses.replace(given, saved=(widen(out), logsumexp)))[0]

    return jax.vjp(run, query, key, value)[1](widen(grad))


@padding_rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward_padding(
    result: Operand,
    grad: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    out: Operand,
    logsumexp: Operand,
    dropout_p: float,
    is_causal: bool,
    mask: Operand | None,
    scale: Any,
) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        for each in (grad, query, out):
            op[each] = op[each].masked([2], 0)
        op[logsumexp] = op[logsumexp].masked([2], np.inf)  # so that its weights are all zero
        given = op[mask].masked([-2], 0) if mask else None
        return op.plain(attn_mask=mask_padded_keys(op, query, [key, value], is_causal, given))

    queries, keys, scores = _attention_labels(is_causal, mask)
    operands = dict.fromkeys([grad, query, out, logsumexp], queries)
    return PaddingRule(
        {**operands, key: keys, value: keys, mask: scores},
        [queries, keys],
        equal=_equal_lengths(query, key, value, mask),
        lower=lower,
    )
