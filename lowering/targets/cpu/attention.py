"""Scaled dot-product attention, in tiles.

Only one tile of scores exists at a time, so memory is linear in the sequence length.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.attention import by_key_head, by_query_head, within_reach
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu.target import CPU

#: The most scores in one tile.
_TILE_SCORES = 1 << 21
_BAND_QUERIES = 512
_MAX_BANDS = 8
_FEW_QUERIES = 16
#: The axes of a tiling that choose the keys, and those that choose the queries among them.
_HEADS, _QUERIES = slice(0, 2), slice(2, 4)


class _Tiling:
    """Splits [batch, key head, query head in the group, query] into equal tiles."""

    def __init__(self, query: Array, key: Array) -> None:
        self.shape = query.shape[:4]
        self.tile = list(self.shape)
        static = all(isinstance(size, int) for size in (*self.shape, key.shape[-2]))
        static = static and not context.current().partitioned  # tiles would cut across shards
        if static and math.prod(self.shape) * key.shape[-2] > _TILE_SCORES:
            room = max(_TILE_SCORES // key.shape[-2], 128)
            self.tile[3] = -(-self.shape[3] // -(-self.shape[3] // room))
            room = max(room // self.tile[3], 1)
            for axis in (2, 1, 0):
                size = self.shape[axis]
                self.tile[axis] = max(d for d in range(1, min(room, size) + 1) if size % d == 0)
                room //= self.tile[axis]
        self.counts = [1] * 4
        if self.tile != list(self.shape):
            self.counts = [-(-size // t) for size, t in zip(self.shape, self.tile, strict=True)]

    def loop(self, axes: slice, start: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
        """Run `body(corner, state)` for each tile along `axes`. The last queries may overlap."""
        counts = self.counts[axes]
        if math.prod(counts) == 1:
            return body(start, state)

        def step(index: Array, state: Any) -> Any:
            corner, position = [*start], jnp.unravel_index(index, counts)
            corner[axes] = [p * t for p, t in zip(position, self.tile[axes], strict=True)]
            return body(corner, state)

        return lax.fori_loop(0, math.prod(counts), step, state)

    def _starts(self, x: Array, corner: Any, axes: int) -> list[Any]:
        return [corner[d] if d < axes and x.shape[d] != 1 else 0 for d in range(x.ndim)]

    def read(self, x: Array, corner: Any, axes: int = 4) -> Array:
        sizes = [self.tile[d] if d < axes and n != 1 else n for d, n in enumerate(x.shape)]
        return lax.dynamic_slice(x, self._starts(x, corner, axes), sizes)

    def write(self, x: Array, tile: Array, corner: Any, axes: int = 4) -> Array:
        return lax.dynamic_update_slice(x, tile, self._starts(x, corner, axes))

    def query_positions(self, corner: Any) -> Array:
        start = jnp.minimum(corner[3], self.shape[3] - self.tile[3])
        return (start + jnp.arange(self.tile[3]))[:, None]


class _Attention:
    """Attention over one tiling of the scores.

    `first_query` is the position of the first query among the keys; None if all are visible.
    """

    def __init__(
        self, query: Array, key: Array, value: Array, first_query: int | None, mask: Any, scale: Any
    ) -> None:
        self.heads = key.shape[1]
        self.query, self.key, self.value = by_key_head(query, self.heads), widen(key), widen(value)
        self.scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        self.first_query = first_query
        self.mask = None
        if mask is not None:
            self.mask = by_key_head(lax.broadcast_to_rank(mask, 4), self.heads)
        self.tiling = _Tiling(self.query, key)

    def _masked(self, scores: Array, corner: Any) -> Array:
        if self.mask is not None:
            scores += cast(self.tiling.read(self.mask, corner), scores.dtype)
        if self.first_query is not None:
            reach = cast(self.first_query + self.tiling.query_positions(corner), np.int32)
            scores = jnp.where(
                jnp.arange(scores.shape[-1], dtype=np.int32) <= reach, scores, -np.inf
            )
        return scores

    def forward(self) -> tuple[Array, Array]:
        out = jnp.zeros((*self.tiling.shape, self.value.shape[-1]), self.query.dtype)
        results = out, jnp.zeros(self.tiling.shape, out.dtype)
        results = self.tiling.loop(_HEADS, [0] * 4, self._forward_heads, results)
        return jax.tree.map(by_query_head, results)

    def _forward_heads(self, heads: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
        tiling = self.tiling
        against_keys = _matmul_with_keys(tiling.read(self.key, heads, 2))
        v = tiling.read(self.value, heads, 2)

        def attend(corner: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
            q = tiling.read(self.query, corner) * self.scale
            scores = self._masked(against_keys(q), corner)
            peak = jnp.max(scores, -1, keepdims=True)
            # A query that may attend to nothing gives zeros, as in eager.
            peak = jnp.where(peak == -np.inf, 0, peak)
            weights = jnp.exp(scores - peak)
            total = jnp.sum(weights, -1, keepdims=True)
            total = jnp.where(total == 0, 1, total)
            tiles = _over_keys(weights, v) / total, (peak + jnp.log(total))[..., 0]
            return jax.tree.map(
                lambda whole, tile: tiling.write(whole, tile, corner), results, tiles
            )

        return tiling.loop(_QUERIES, heads, attend, results)

    def backward(self, *saved: Array) -> tuple[Array, Array, Array]:
        grad, out, logsumexp = (by_key_head(x, self.heads) for x in saved)
        along_out = jnp.sum(grad * out, -1, keepdims=True)
        body = functools.partial(self._backward_heads, grad, along_out, logsumexp)
        zeros = tuple(map(jnp.zeros_like, (self.query, self.key, self.value)))
        grad_q, grad_k, grad_v = self.tiling.loop(_HEADS, [0] * 4, body, zeros)
        return by_query_head(grad_q), grad_k, grad_v

    def _backward_heads(
        self, grad: Array, along_out: Array, logsumexp: Array, heads: Any, grads: Sequence[Array]
    ) -> tuple[Array, ...]:
        tiling = self.tiling
        k, v = tiling.read(self.key, heads, 2), tiling.read(self.value, heads, 2)
        against_keys, against_values = _matmul_with_keys(k), _matmul_with_keys(v)

        def accumulate(corner: Any, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            q, grad_tile = tiling.read(self.query, corner) * self.scale, tiling.read(grad, corner)
            scores = self._masked(against_keys(q), corner)
            weights = jnp.exp(scores - tiling.read(logsumexp, corner)[..., None])
            grad_scores = weights * (against_values(grad_tile) - tiling.read(along_out, corner))
            fresh = tiling.query_positions(corner) >= corner[3]  # rows that no earlier tile covered
            return (
                tiling.write(totals[0], _over_keys(grad_scores, k) * self.scale, corner),
                totals[1] + _over_queries(grad_scores, jnp.where(fresh, q, 0)),
                totals[2] + _over_queries(weights, jnp.where(fresh, grad_tile, 0)),
            )

        start = grads[0], jnp.zeros_like(k.mT), jnp.zeros_like(v.mT)
        grad_q, *turned = tiling.loop(_QUERIES, heads, accumulate, start)
        return grad_q, *(
            tiling.write(whole, part.mT, heads, 2)
            for whole, part in zip(grads[1:], turned, strict=True)
        )


def _matmul_with_keys(keys: Array) -> Callable[[Array], Array]:
    """Rows times keys. XLA transposes one of the two: the keys just once, or else a few rows."""
    turned = keys.mT

    def products(rows: Array) -> Array:
        count, length = rows.shape[2] * rows.shape[3], keys.shape[2]
        static = isinstance(count, int) and isinstance(length, int)
        if not (static and count <= min(_FEW_QUERIES, length // 4)):
            return jnp.einsum("bhgqd,bhdk->bhgqk", rows, turned)
        columns = lax.optimization_barrier(jnp.moveaxis(rows, -1, 2))
        by_key = lax.optimization_barrier(jnp.einsum("bhkd,bhdgq->bhkgq", keys, columns))
        return jnp.moveaxis(by_key, 2, -1)

    return products


def _over_keys(weights: Array, values: Array) -> Array:
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights, values)


def _over_queries(weights: Array, rows: Array) -> Array:
    """A matmul that contracts over queries.

    Keys come last, so the tile of weights is never transposed.
    """
    turned = lax.optimization_barrier(jnp.moveaxis(rows, -1, 2))
    return lax.optimization_barrier(jnp.einsum("bhdgq,bhgqk->bhdk", turned, weights))


def _bands(
    query: Array, key: Array, value: Array, causal: bool, mask: Any, scale: Any
) -> Iterator[tuple[slice, _Attention]]:
    """Long causal attention in bands of queries, each with only the keys that it can see."""
    length = query.shape[2]
    if not (causal and isinstance(length, int) and length):
        yield slice(None), _Attention(query, key, value, 0 if causal else None, mask, scale)
        return
    # Bands end where the blocks of eager's kernel do, so that a NaN spoils no more rows than there.
    size = _BAND_QUERIES * -(-length // (_BAND_QUERIES * _MAX_BANDS))
    for start in range(0, length, size):
        rows = slice(start, min(start + size, length))
        own_mask = mask[..., rows, :] if mask is not None and mask.shape[-2] > 1 else mask
        keys, values, own_mask = within_reach(rows.stop, key, value, own_mask)
        yield rows, _Attention(query[:, :, rows], keys, values, start, own_mask, scale)


@CPU.lowers(aten._scaled_dot_product_flash_attention_for_cpu)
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
    bands = [band.forward() for _, band in _bands(query, key, value, is_causal, attn_mask, scale)]
    return [jnp.concatenate(parts, 2) for parts in zip(*bands, strict=True)]


@CPU.lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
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
) -> list[Array]:
    def total(parts: Sequence[Array]) -> Array:
        gaps = ([(0, 0), (0, 0), (0, key.shape[2] - part.shape[2]), (0, 0)] for part in parts)
        return functools.reduce(jnp.add, map(jnp.pad, parts, gaps))

    bands = [
        band.backward(*(saved[:, :, rows] for saved in (grad, out, logsumexp)))
        for rows, band in _bands(query, key, value, is_causal, attn_mask, scale)
    ]
    grad_q, grad_k, grad_v = zip(*bands, strict=True)
    return [jnp.concatenate(grad_q, 2), total(grad_k), total(grad_v)]
