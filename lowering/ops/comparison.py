"""Comparisons, logic and selection."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    aten,
    aten_and_prims,
    pointwise,
    prims,
)
from dynamo_xla.lowering.ops.creation import creation_padding
from dynamo_xla.lowering.padding.rules import (
    FREE,
    Operand,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.promotion import (
    cast,
    common_dtype,
    is_exact,
)
from dynamo_xla.lowering.registry import lowers


def _comparison(compare: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Any, y: Any) -> Array:
        dtype = common_dtype()
        return compare(cast(x, dtype), cast(y, dtype))

    return rule


def _logic(combine: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, y: combine(cast(x, np.bool_), cast(y, np.bool_))


for _name, _compare in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    pointwise(*aten_and_prims(_name))(_comparison(_compare))
for _name in ("logical_and", "logical_or", "logical_xor"):
    pointwise(getattr(aten, _name))(_logic(getattr(jnp, _name)))
pointwise(aten.logical_not)(lambda x: ~cast(x, np.bool_))
pointwise(aten.isnan)(jnp.isnan)
pointwise(aten.isinf)(jnp.isinf)
pointwise(prims.isfinite)(jnp.isfinite)


@pointwise(aten.signbit, prims.signbit)
def signbit(x: Array) -> Array:
    return x < 0 if is_exact(x.dtype) else jnp.signbit(x)


@pointwise(aten.where.self, prims.where)
def where(condition: Array, x: Any, y: Any) -> Array:
    dtype = context.result_dtype()
    return jnp.where(cast(condition, np.bool_), cast(x, dtype), cast(y, dtype))


@pointwise(aten.masked_fill)
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return where(mask, value, x)


@lowers(aten.isin)
def isin(elements: Any, pool: Any, *, assume_unique: bool = False, invert: bool = False) -> Array:
    dtype = common_dtype()
    return jnp.isin(cast(elements, dtype), cast(pool, dtype), invert=invert)


@padding_rule(aten.isin)
def isin_padding(result: Operand, elements: Any, pool: Any, *_: Any) -> PaddingRule:
    operands = {x: x.labels() for x in leaves(elements, Operand)}
    operands |= {x: [FREE] * x.rank for x in leaves(pool, Operand)}
    return PaddingRule(operands, [result.labels()], checked=leaves(pool, Operand))


@lowers(aten._assert_async.msg, aten._assert_async.default)
def assert_async(condition: Array, message: str = "Assertion failed") -> None:
    context.check(cast(condition, np.bool_), RuntimeError, message.replace("{}", "{ }"))


@lowers(aten._assert_tensor_metadata.default)
def assert_tensor_metadata(
    x: Array, size: Any = None, stride: Any = None, dtype: Any = None, **placement: Any
) -> None:
    """Do nothing: tracing has already checked the metadata."""


padding_rule(aten._assert_tensor_metadata)(creation_padding)
