"""`flex_attention`: attention with the user's functions of each score and its position.

Queries are taken in blocks, so memory is linear in the length. As in eager, a block mask acts
through its `mask_mod` alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import GraphModule

from dynamo_xla.lowering.ops.attention import by_key_head, by_query_head
from dynamo_xla.lowering.ops.control_flow import call_body, with_checks
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.promotion import cast, is_float, widen
from dynamo_xla.lowering.registry import OpName, lowers

higher_order, flex_lib = OpName("higher_order"), OpName("flex_lib")
_BLOCK_SCORES = 1 << 22
_LOG_2 = math.log(2)


def _at_each_score(
    body: GraphModule, scores: Sequence[Array], positions: Sequence[Array], buffers: Any
) -> tuple[Array, Array]:
    """The first result of `body(scores[0], *positions, scores[1], *buffers)`, and any failure."""

    def at_one(values: Sequence[Array], position: Sequence[Array]) -> tuple[Array, Array]:
        inputs = [*values[:1], *position, *values[1:], *buffers]
        results, failure = call_body(body, inputs, jnp.zeros(2, np.int64))
        return jnp.asarray(results[0] if isinstance(results, list | tuple) else results), failure

    mapped: Any = at_one
    for axis in reversed(range(4)):
        mapped = jax.vmap(mapped, (0, [0 if each == axis else None for each in range(4)]))
    results, failures = mapped(list(scores), list(positions))
    code = failures[..., 0].max()
    culprit = jnp.where(failures[..., 0] == code, failures[..., 1], np.iinfo(np.int64).min).max()
    return results, jnp.stack([code, culprit])


def _first(*failures: Array) -> Array:
    stacked = jnp.concatenate([each.reshape(-1, 2) for each in failures])
    return stacked[jnp.argmax(stacked[:, 0] != 0)]


@dataclass
class _Flex:
    query: Array
    key: Array
    value: Array
    score_mod: GraphModule
    mask_mod: GraphModule
    scale: float
    mask_buffers: Sequence[Any]

    def __post_init__(self) -> None:
        self.key, self.value = (
            jnp.broadcast_to(widen(x), (self.query.shape[0], *x.shape[1:]))
            for x in (self.key, self.value)
        )

    def grouped(self, x: Array) -> Array:
        return by_key_head(x, self.key.shape[1])

    def with_keys(self, rows: Array, keys: Array) -> Array:
        return by_query_head(einsum("bhgqd,bhkd->bhgqk", self.grouped(rows), keys))

    def over_keys(self, weights: Array, values: Array) -> Array:
        return by_query_head(einsum("bhgqk,bhkd->bhgqd", self.grouped(weights), values))

    def over_queries(self, weights: Array, rows: Array) -> Array:
        return einsum("bhgqk,bhgqd->bhkd", self.grouped(weights), self.grouped(rows))

    def positions(self, queries: Array) -> list[Array]:
        sizes = *self.query.shape[:2], self.key.shape[2]
        rows, heads, keys = (jnp.arange(size, dtype=np.int32) for size in sizes)
        return [rows, heads, queries, keys]

    def modified(self, scores: Array, at: list[Array], buffers: Any) -> tuple[Array, Any]:
        """The scores that the softmax takes; and the mask with any failure."""
        visible, masking = _at_each_score(self.mask_mod, [], at, self.mask_buffers)
        changed, scoring = _at_each_score(self.score_mod, [scores], at, buffers)
        changed = jnp.where(visible, cast(changed, scores.dtype), -np.inf)
        return changed, (visible, _first(masking, scoring))

    def in_blocks(self, body: Callable[..., Any], totals: Any, *by_query: Array) -> Any:
        """Scans `body(totals, queries, *blocks)`, which gives totals, a failure and blocks."""
        length = self.query.shape[2]
        each = math.prod(self.query.shape[:2]) * self.key.shape[2]
        is_static = isinstance(length * each, int) and length * each
        size = min(max(_BLOCK_SCORES // each, 16), length) if is_static else length

        def block(totals: Any, start: Any, size: Any = size) -> Any:
            queries = cast(start + jnp.arange(size), np.int32)
            parts = (lax.dynamic_slice_in_dim(x, start, size, 2) for x in by_query)
            return body(totals, queries, *parts)

        def run(failure: Array) -> Any:
            if not is_static or size == length:
                sums, (failure, parts) = block(totals, 0)
                return (sums, parts), failure
            whole = length // size * size
            sums, (failure, stacked) = lax.scan(block, totals, jnp.arange(0, whole, size))
            parts = [jnp.moveaxis(x, 0, 2) for x in stacked]
            parts = [x.reshape(*x.shape[:2], whole, *x.shape[4:]) for x in parts]
            if whole == length:
                return (sums, parts), _first(failure)
            sums, (last_failure, rest) = block(sums, whole, length - whole)
            parts = [jnp.concatenate(pair, 2) for pair in zip(parts, rest, strict=True)]
            return (sums, parts), _first(failure, last_failure)

        return with_checks(run)


@lowers(higher_order.flex_attention)
def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> list[Array]:
    """The result; and to base 2, the logarithm of each query's total weight and its top score."""
    flex = _Flex(query, key, value, score_mod, block_mask[-1], scale, mask_buffers)

    def attend(nothing: None, queries: Array, rows: Array) -> Any:
        scores = flex.with_keys(rows, flex.key) * scale
        scores, (_, failure) = flex.modified(scores, flex.positions(queries), score_buffers)
        peak = jnp.max(scores, -1, keepdims=True)
        shift = jnp.where(peak == -np.inf, 0, peak)
        weights = jnp.exp(scores - shift)
        total = jnp.sum(weights, -1, keepdims=True)
        out = flex.over_keys(weights, flex.value) / jnp.where(total == 0, 1, total)
        logarithms = (x[..., 0] / _LOG_2 for x in (shift + jnp.log(total), peak))
        return None, (failure, [out, *logarithms])

    return flex.in_blocks(attend, None, query)[1]


@lowers(higher_order.flex_attention_backward)
def flex_attention_backward(
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    grad: Array | None,
    grad_logsumexp: Array | None,
    score_mod: GraphModule,
    score_mod_backward: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> list[Any]:
    flex = _Flex(query, key, value, score_mod, block_mask[-1], scale, mask_buffers)
    grad = widen(jnp.zeros_like(out) if grad is None else grad)
    offset = jnp.sum(grad * widen(out), -1)
    offset = offset if grad_logsumexp is None else offset - grad_logsumexp / _LOG_2
    learned = {
        index: x
        for index, x in enumerate(score_buffers)
        if isinstance(x, jax.Array) and is_float(x.dtype)
    }

    def step(totals: Any, queries: Array, rows: Array, grad: Array, *statistics: Array) -> Any:
        logsumexp, offset = (x[..., None] for x in statistics)
        raw, at = flex.with_keys(rows, flex.key) * scale, flex.positions(queries)

        def with_buffers(given: dict[int, Array]) -> Any:
            return flex.modified(raw, at, [given.get(*pair) for pair in enumerate(score_buffers)])

        # torch's own gradient of a buffer has that buffer's size for every score.
        scores, pull_back, (visible, failure) = jax.vjp(with_buffers, learned, has_aux=True)
        weights = jnp.where(logsumexp == -np.inf, 0, jnp.exp(scores - logsumexp * _LOG_2))
        grad_scores = weights * (flex.with_keys(grad, flex.value) - offset)
        grad_raw, _ = _at_each_score(score_mod_backward, [raw, grad_scores], at, score_buffers)
        grad_raw = jnp.where(visible, cast(grad_raw, raw.dtype) * scale, 0)
        (grad_buffers,) = jax.tree.map(widen, pull_back(grad_scores))
        shares = flex.over_queries(grad_raw, rows), flex.over_queries(weights, grad), grad_buffers
        return jax.tree.map(jnp.add, totals, shares), (
            failure,
            [flex.over_keys(grad_raw, flex.key)],
        )

    zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)), (flex.key, flex.value, learned))
    (*shared, grad_buffers), (grad_query,) = flex.in_blocks(
        step, zeros, query, grad, logsumexp, offset
    )
    if key.shape[0] != query.shape[0]:
        shared = [x.sum(0, keepdims=True) for x in shared]
    return [grad_query, *shared, [grad_buffers.get(i) for i in range(len(score_buffers))]]


@lowers(flex_lib.zeros_and_scatter)
def zeros_and_scatter(shape: Sequence[int], indices: Sequence[Array], values: Array) -> Array:
    return jnp.zeros(shape, values.dtype).at[tuple(indices)].add(values)
