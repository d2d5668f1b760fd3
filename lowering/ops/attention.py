"""Scaled dot-product attention, lowered whole and in tiles.

Only one tile of scores exists at a time, so memory is linear in the sequence length.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

#: The most scores in one tile.
_TILE_SCORES = 1 << 21
_BAND_QUERIES = 512
_MAX_BANDS = 8


class _Tiling:
    """Splits [batch, key head, query head in the group, query] into equal tiles."""

    def __init__(self, query: Array, key: Array) -> None:
        self.shape = query.shape[:4]
        self.tile = list(self.shape)
        static = all(isinstance(size, int) for size in (*self.shape, key.shape[-2]))
        static = static and not context.current().partitioned  # tiles would cut across shards
        if static and context.on_cpu() and math.prod(self.shape) * key.shape[-2] > _TILE_SCORES:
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

    def loop(self, body: Callable[[Any, Any], Any], state: Any) -> Any:
        """Run `body(corner, state)` for each tile. The last tile of queries may overlap."""
        if math.prod(self.counts) == 1:
            return body([0] * 4, state)

        def step(index: Array, state: Any) -> Any:
            position = jnp.unravel_index(index, self.counts)
            return body([p * t for p, t in zip(position, self.tile, strict=True)], state)

        return lax.fori_loop(0, math.prod(self.counts), step, state)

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


def _by_key_head(x: Array, key_heads: int) -> Array:
    """[batch, head, ...] as [batch, key head, head in the group, ...]."""
    heads = x.shape[1]
    groups = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return widen(x).reshape(x.shape[0], *groups, *x.shape[2:])


class _Attention:
    """`first_query` is the position of the first query among the keys; None if all are visible."""

    def __init__(
        self, query: Array, key: Array, value: Array, first_query: int | None, mask: Any, scale: Any
    ) -> None:
        self.heads = key.shape[1]
        self.query, self.key, self.value = _by_key_head(query, self.heads), widen(key), widen(value)
        self.scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        self.first_query = first_query
        self.mask = None
        if mask is not None:
            self.mask = _by_key_head(lax.broadcast_to_rank(mask, 4), self.heads)
        self.tiling = _Tiling(self.query, key)

    def _operands(self, corner: Any) -> tuple[Array, Array, Array]:
        read = self.tiling.read
        return read(self.query, corner), read(self.key, corner, 2), read(self.value, corner, 2)

    def _scores(self, query: Array, key: Array, corner: Any) -> Array:
        scores = _against_keys(query * self.scale, key)
        if self.mask is not None:
            scores += cast(self.tiling.read(self.mask, corner), scores.dtype)
        if self.first_query is not None:
            reach = self.first_query + self.tiling.query_positions(corner)
            scores = jnp.where(jnp.arange(key.shape[2]) <= reach, scores, -np.inf)
        return scores

    def forward(self) -> tuple[Array, Array]:
        tiling, dtype = self.tiling, self.query.dtype

        def attend(corner: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
            q, k, v = self._operands(corner)
            scores = self._scores(q, k, corner)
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

        out = jnp.zeros((*tiling.shape, self.value.shape[-1]), dtype)
        return jax.tree.map(
            _by_query_head, tiling.loop(attend, (out, jnp.zeros(tiling.shape, dtype)))
        )

    def backward(self, *saved: Array) -> tuple[Array, Array, Array]:
        tiling = self.tiling
        grad, out, logsumexp = (_by_key_head(x, self.heads) for x in saved)
        along_out = jnp.sum(grad * out, -1, keepdims=True)

        def accumulate(corner: Any, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            q, k, v = self._operands(corner)
            grad_tile = tiling.read(grad, corner)
            weights = jnp.exp(
                self._scores(q, k, corner) - tiling.read(logsumexp, corner)[..., None]
            )
            grad_scores = weights * (_against_keys(grad_tile, v) - tiling.read(along_out, corner))
            grad_q = tiling.write(grads[0], _over_keys(grad_scores, k) * self.scale, corner)
            fresh = tiling.query_positions(corner) >= corner[3]  # rows that no earlier tile covered
            additions = (
                _over_queries(factor, jnp.where(fresh, rows, 0))
                for factor, rows in ((grad_scores, q * self.scale), (weights, grad_tile))
            )
            return grad_q, *(
                tiling.write(total, tiling.read(total, corner, 2) + addition, corner, 2)
                for total, addition in zip(grads[1:], additions, strict=True)
            )

        zeros = tuple(map(jnp.zeros_like, (self.query, self.key, self.value)))
        grad_q, grad_k, grad_v = tiling.loop(accumulate, zeros)
        return _by_query_head(grad_q), grad_k, grad_v


def _by_query_head(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])


def _against_keys(rows: Array, keys: Array) -> Array:
    return jnp.einsum("bhgqd,bhkd->bhgqk", rows, keys)


def _over_keys(weights: Array, values: Array) -> Array:
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights, values)


def _over_queries(weights: Array, rows: Array) -> Array:
    """Only the small operand and the result are transposed, never the tile of weights."""
    turned = lax.optimization_barrier(jnp.moveaxis(rows, -1, 2))
    return lax.optimization_barrier(jnp.einsum("bhdgq,bhgqk->bhdk", turned, weights)).mT


def _bands(
    query: Array, key: Array, value: Array, causal: bool, mask: Any, scale: Any
) -> Iterator[tuple[slice, _Attention]]:
    """Long causal attention in bands of queries, each with only the keys that it can see."""
    length, count = query.shape[2], 1
    if causal and mask is None and isinstance(length, int) and length == key.shape[2]:
        count = min(max(length // _BAND_QUERIES, 1), _MAX_BANDS)
    if count == 1:
        yield slice(None), _Attention(query, key, value, 0 if causal else None, mask, scale)
        return
    for start, end in itertools.pairwise(length * band // count for band in range(count + 1)):
        operands = query[:, :, start:end], key[:, :, :end], value[:, :, :end]
        yield slice(start, end), _Attention(*operands, start, None, scale)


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
    bands = [band.forward() for _, band in _bands(query, key, value, is_causal, attn_mask, scale)]
    return [jnp.concatenate(parts, 2) for parts in zip(*bands, strict=True)]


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
