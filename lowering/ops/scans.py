"""Cumulative ops."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    accepts_0d,
    aten,
    refuse_complex,
)
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import (
    accumulator,
    cast,
    for_compute,
    is_exact,
)
from dynamo_xla.lowering.registry import lowers

Pair = tuple[Array, Array]


def _as_accumulator(x: Array) -> Array:
    x = for_compute(x)
    return cast(x, accumulator(x.dtype))


@lowers(aten.cumsum)
@accepts_0d
def cumsum(x: Array, dim: int, **dtype: Any) -> Array:
    return prefix_sum(for_compute(x), dim % x.ndim)


@context.building_block
def prefix_sum(x: Array, axis: int) -> Array:
    return lax.cumsum(cast(x, accumulator(x.dtype)), axis)


@lowers(aten.cumprod)
@accepts_0d
def cumprod(x: Array, dim: int, **dtype: Any) -> Array:
    x = _as_accumulator(x)
    if is_exact(x.dtype):
        return lax.cumprod(x, dim % x.ndim)
    # One by one: a stretch of factors may overflow where no running product does.
    factors = jnp.moveaxis(x, dim, 0)
    start = jnp.ones_like(factors[0])
    _, products = lax.scan(lambda product, factor: (product * factor,) * 2, start, factors)
    return jnp.moveaxis(products, 0, dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp, refuses=refuse_complex)
@accepts_0d
def logcumsumexp(x: Array, dim: int) -> Array:
    return lax.associative_scan(jnp.logaddexp, for_compute(x), axis=dim % x.ndim)


def _cumulative_minmax(replaces: Callable[[Array, Array], Array]) -> Callable[..., Pair]:
    def later_if_better(earlier: Pair, later: Pair) -> Pair:
        take = jnp.isnan(later[0]) | replaces(later[0], earlier[0])
        return jnp.where(take, later[0], earlier[0]), jnp.where(take, later[1], earlier[1])

    @accepts_0d
    def rule(x: Array, dim: int) -> Pair:
        positions = lax.broadcasted_iota(np.int64, x.shape, dim % x.ndim)
        return lax.associative_scan(later_if_better, (x, positions), axis=dim % x.ndim)

    return rule


lowers(aten.cummax)(_cumulative_minmax(jnp.greater_equal))
lowers(aten.cummin)(_cumulative_minmax(jnp.less_equal))


@padding_rule(
    aten.cumsum, aten.cumprod, aten.logcumsumexp, aten._logcumsumexp, aten.cummax, aten.cummin
)
def scan_padding(result: Operand, x: Operand, dim: int, *_: Any) -> PaddingRule:
    """Put the padding last, and zero it: a target may scan blocks that hold some."""
    labels = x.labels([dim], ORDERED)
    return PaddingRule({x: labels}, [labels], reduced=[ORDERED])
