"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import complex_functions
from dynamo_xla.lowering.ops.arithmetic import true_divide
from dynamo_xla.lowering.ops.common import (
    aten,
    aten_and_prims,
    elementwise,
    pointwise,
    prims,
    refuse_complex,
)
from dynamo_xla.lowering.padding.rules import (
    broadcasting,
    padding_rule,
)
from dynamo_xla.lowering.promotion import (
    cast,
    is_complex,
    is_exact,
    widen,
)
from dynamo_xla.lowering.registry import lowers

_ANY_TYPE: dict[str, Callable[..., Array]] = {
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log10": lambda x: jnp.log(x) * (1 / math.log(10)),
    "log1p": jnp.log1p,
    "neg": jnp.negative,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lax.rsqrt,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
    "bitwise_not": jnp.invert,
    "conj_physical": jnp.conj,
}
# On their branch cuts XLA's complex versions pick the other side than torch does.
_REAL_ONLY: dict[str, Callable[..., Array]] = {
    "acos": jnp.arccos,
    "acosh": jnp.arccosh,
    "asin": jnp.arcsin,
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "atanh": jnp.arctanh,
}


def _or_complex(name: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def choose(for_reals: Callable[..., Array]) -> Callable[..., Array]:
        for_complex = complex_functions.BY_NAME.get(name, for_reals)

        def rule(x: Array) -> Array:
            return for_complex(x) if is_complex(x.dtype) else for_reals(x)

        return rule

    return choose


for _name, _function in _ANY_TYPE.items():
    elementwise(*aten_and_prims(_name))(_or_complex(_name)(_function))
for _name, _function in _REAL_ONLY.items():
    elementwise(*aten_and_prims(_name), refuses=refuse_complex)(_function)
elementwise(prims.cbrt, refuses=refuse_complex)(jnp.cbrt)


@elementwise(aten.exp2, prims.exp2)
@_or_complex("exp2")
def exp2(x: Array) -> Array:
    return lax.pow(jnp.full_like(x, 2), x)  # exact for whole numbers, unlike exp(x * log 2)


@elementwise(aten.log2, prims.log2)
@_or_complex("log2")
def log2(x: Array) -> Array:
    # Split off the exponent, so that floor(log2(8)) is 3.
    mantissa, exponent = frexp(x)
    low = mantissa < math.sqrt(0.5)
    return jnp.log(jnp.where(low, 2 * mantissa, mantissa)) * (1 / math.log(2)) + (exponent - low)


@elementwise(aten.ceil, prims.ceil)
def ceil(x: Array) -> Array:
    return x if is_exact(x.dtype) else jnp.ceil(x)


@elementwise(aten.floor, prims.floor)
def floor(x: Array) -> Array:
    return x if is_exact(x.dtype) else jnp.floor(x)


@elementwise(aten.trunc, prims.trunc)
def trunc(x: Array) -> Array:
    return x if is_exact(x.dtype) else jnp.trunc(x)


@elementwise(aten.frac)
def frac(x: Array) -> Array:
    return x - jnp.trunc(x)


@lowers(aten.round.default, aten.round.decimals, prims.round)
def round_(x: Array, *, decimals: int = 0) -> Array:
    if is_exact(x.dtype):
        return x
    x = widen(x)
    if decimals == 0:
        return jnp.rint(x)
    power = jnp.full((), 10.0 ** abs(decimals), x.dtype)
    if decimals > 0:
        return true_divide(jnp.rint(x * power), power)
    return jnp.rint(true_divide(x, power)) * power


padding_rule(aten.round.default, aten.round.decimals, prims.round)(broadcasting)


@context.building_block
def abs_(x: Array) -> Array:
    return jnp.abs(x)


pointwise(aten.abs, prims.abs)(_or_complex("abs")(abs_))


@elementwise(aten.sign, aten.sgn, prims.sign)
def sign(x: Array) -> Array:
    if x.dtype == np.bool_:
        return x
    if is_complex(x.dtype):
        return jnp.sign(x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@pointwise(aten.angle)
def angle(x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.arctan2(x.imag, x.real)
    x = widen(cast(x, context.result_dtype()))
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, math.pi, 0))


@lowers(aten.frexp.Tensor, prims.frexp)
def frexp(x: Array) -> tuple[Array, Array]:
    x = widen(x)
    is_denormal = (abs(x) < jnp.finfo(x.dtype).tiny) & (x != 0)  # JAX would take one for zero
    mantissa, exponent = jnp.frexp(jnp.where(is_denormal, x * 2.0**64, x))
    return mantissa, jnp.where(is_denormal, exponent - 64, exponent)


padding_rule(aten.frexp.Tensor, prims.frexp)(broadcasting)


@pointwise(aten.nan_to_num, refuses=refuse_complex)
def nan_to_num(x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if is_exact(x.dtype):
        return x
    limits = jnp.finfo(x.dtype)
    cases = (
        (jnp.isnan(x), nan, 0),
        (x == np.inf, posinf, limits.max),
        (x == -np.inf, neginf, limits.min),
    )
    for found, given, default in cases:
        x = jnp.where(found, cast(default if given is None else given, x.dtype), x)
    return x


@elementwise(aten.sigmoid)
@_or_complex("sigmoid")
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@lowers(aten.complex)
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@lowers(aten.polar)
def polar(magnitude: Array, phase: Array) -> Array:
    return lax.complex(magnitude * jnp.cos(phase), magnitude * jnp.sin(phase))


padding_rule(aten.complex, aten.polar)(broadcasting)
