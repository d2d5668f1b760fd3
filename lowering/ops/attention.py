"""Scaled dot-product attention, lowered whole and in tiles.

Only one tile of scores exists at a time, so memory is linear in the sequence length and the
scores stay in cache between the two products.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

#: Attention with at most this many scores is not tiled.
_UNTILED_SCORES = 1 << 18
#: The number of scores in one tile.
_TILE_SCORES = 1 << 18


class _Tiling:
    """Splits [batch, key head, query head in the group, query] into equal tiles."""

    def __init__(self, query: Array, key: Array) -> None:
        self.shape = query.shape[:4]
        self.tile = list(self.shape)
        static = all(isinstance(size, int) for size in (*self.shape, key.shape[-2]))
        static = static and not context.current().partitioned  # tiles would cut across shards
        if static and context.on_cpu() and math.prod(self.shape) * key.shape[-2] > _UNTILED_SCORES:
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


def _product(equation: str, x: Array, y: Array) -> Array:
    return jnp.einsum(equation, x, y)


class _Attention:
    def __init__(
        self, query: Array, key: Array, value: Array, causal: bool, mask: Any, scale: Any
    ) -> None:
        self.heads = key.shape[1]
        self.query, self.key, self.value = _by_key_head(query, self.heads), widen(key), widen(value)
        self.scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        self.causal = causal
        self.mask = None
        if mask is not None:
            self.mask = _by_key_head(lax.broadcast_to_rank(mask, 4), self.heads)
        self.tiling = _Tiling(self.query, key)

    def operands(self, corner: Any) -> tuple[Array, Array, Array]:
        read = self.tiling.read
        return read(self.query, corner), read(self.key, corner, 2), read(self.value, corner, 2)

    def scores(self, query: Array, key: Array, corner: Any) -> Array:
        scores = _product("bhgqd,bhkd->bhgqk", query * self.scale, key)
        if self.mask is not None:
            scores += cast(self.tiling.read(self.mask, corner), scores.dtype)
        if self.causal:
            visible = jnp.arange(key.shape[2]) <= self.tiling.query_positions(corner)
            scores = jnp.where(visible, scores, -np.inf)
        return scores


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
) -> tuple[Array, Array]:
    problem = _Attention(query, key, value, is_causal, attn_mask, scale)
    tiling, dtype = problem.tiling, problem.query.dtype

    def attend(corner: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
        q, k, v = problem.operands(corner)
        scores = problem.scores(q, k, corner)
        peak = jnp.max(scores, -1, keepdims=True)
        # A query that may attend to nothing gives zeros, as in eager.
        peak = jnp.where(peak == -np.inf, 0, peak)
        weights = jnp.exp(scores - peak)
        total = jnp.sum(weights, -1, keepdims=True)
        total = jnp.where(total == 0, 1, total)
        tiles = _product("bhgqk,bhkd->bhgqd", weights, v) / total, (peak + jnp.log(total))[..., 0]
        return jax.tree.map(lambda whole, tile: tiling.write(whole, tile, corner), results, tiles)

    empty = jnp.zeros((*tiling.shape, value.shape[-1]), dtype), jnp.zeros(tiling.shape, dtype)
    out, logsumexp = tiling.loop(attend, empty)
    return out.reshape(*query.shape[:3], -1), logsumexp.reshape(query.shape[:3])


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
) -> tuple[Array, Array, Array]:
    problem = _Attention(query, key, value, is_causal, attn_mask, scale)
    tiling = problem.tiling
    grad, out, logsumexp = (_by_key_head(x, problem.heads) for x in (grad, out, logsumexp))
    along_out = jnp.sum(grad * out, -1, keepdims=True)

    def accumulate(corner: Any, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        q, k, v = problem.operands(corner)
        grad_tile = tiling.read(grad, corner)
        weights = jnp.exp(problem.scores(q, k, corner) - tiling.read(logsumexp, corner)[..., None])
        grad_weights = _product("bhgqd,bhkd->bhgqk", grad_tile, v)
        grad_scores = weights * (grad_weights - tiling.read(along_out, corner)) * problem.scale
        grad_q = tiling.write(grads[0], _product("bhgqk,bhkd->bhgqd", grad_scores, k), corner)
        fresh = tiling.query_positions(corner) >= corner[3]  # rows that no earlier tile covered
        additions = (
            _product("bhgqk,bhgqd->bhkd", factor, jnp.where(fresh, rows, 0))
            for factor, rows in ((grad_scores, q), (weights, grad_tile))
        )
        return grad_q, *(
            tiling.write(total, tiling.read(total, corner, 2) + addition, corner, 2)
            for total, addition in zip(grads[1:], additions, strict=True)
        )

    zeros = tuple(map(jnp.zeros_like, (problem.query, problem.key, problem.value)))
    grad_q, grad_k, grad_v = tiling.loop(accumulate, zeros)
    return grad_q.reshape(query.shape), grad_k, grad_v
