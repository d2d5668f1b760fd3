"""Elementwise arithmetic on two or three operands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import complex_functions
from dynamo_xla.lowering.ops.common import (
    aten,
    aten_and_prims,
    elementwise,
    maximum,
    minimum,
    pointwise,
    prims,
    refuse_complex,
)
from dynamo_xla.lowering.promotion import (
    Number,
    cast,
    for_compute,
    is_complex,
    is_exact,
    rounded_operand,
)

_BINARY: dict[str, Callable[..., Array]] = {
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    "copysign": jnp.copysign,
    "fmax": jnp.fmax,
    "fmin": jnp.fmin,
    "gcd": jnp.gcd,
    "hypot": jnp.hypot,
    "lcm": jnp.lcm,
    "maximum": maximum,
    "minimum": minimum,
}
for _name, _function in _BINARY.items():
    elementwise(*aten_and_prims(_name), rounded=2)(_function)
elementwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)(jnp.left_shift)
elementwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)(
    jnp.right_shift
)
elementwise(aten.logaddexp, refuses=refuse_complex, rounded=2)(jnp.logaddexp)
elementwise(aten.logaddexp2, refuses=refuse_complex, rounded=2)(jnp.logaddexp2)


@elementwise(aten.atan2, prims.atan2, rounded=2)
@context.building_block
def atan2(y: Array, x: Array) -> Array:
    return jnp.arctan2(y, x)


@elementwise(aten.mul, prims.mul, rounded=1)
@context.building_block
def mul(x: Array, y: Array) -> Array:
    return x * y


@pointwise(aten.ldexp.Tensor)
def ldexp(x: Array, exponent: Array) -> Array:
    x = for_compute(x)
    if not is_exact(exponent.dtype) or is_complex(x.dtype):
        return x * for_compute(lax.pow(cast(2, x.dtype), for_compute(exponent)))
    # In three steps, since the power alone may overflow where the result does not.
    bits = jnp.finfo(x.dtype)
    remaining = cast(exponent, np.int64)
    for _ in range(3):
        step = jnp.clip(remaining, bits.minexp, bits.maxexp - 1)
        power = ((step - bits.minexp + 1) << bits.nmant).astype(f"i{x.dtype.itemsize}")
        x, remaining = (
            lax.reduce_precision(x * power.view(x.dtype), bits.nexp, bits.nmant),
            remaining - step,
        )
    return x


def scaled(x: Array, factor: Number | Array) -> Array:
    if not isinstance(factor, jax.Array) and factor == 1:
        return x
    return x * cast(factor, x.dtype)


def _term(x: Array, alpha: Number | Array) -> Array:
    """`alpha * x`.

    Eager multiplies a complex `x` even by 1, so an infinite part makes the other NaN.
    """
    if is_complex(x.dtype) and not isinstance(alpha, jax.Array) and alpha == 1:
        return lax.complex(x.real - 0 * x.imag, x.imag + 0 * x.real)
    return scaled(x, alpha)


@elementwise(aten.add, prims.add, rounded=2)
def add(x: Array, y: Array, alpha: Number = 1) -> Array:
    return x + _term(y, alpha)


@elementwise(aten.sub, prims.sub, rounded=2)
def sub(x: Array, y: Array, alpha: Number = 1) -> Array:
    return x - _term(y, alpha)


@elementwise(aten.rsub, rounded=2)
def rsub(x: Array, y: Array, alpha: Number = 1) -> Array:
    return y - _term(x, alpha)


@elementwise(aten.addcmul)
def addcmul(x: Array, first: Array, second: Array, *, value: Number = 1) -> Array:
    return x + mul(scaled(first, value), second)


@elementwise(aten.addcdiv)
def addcdiv(x: Array, first: Array, second: Array, *, value: Number = 1) -> Array:
    return x + scaled(first, value) / second


@elementwise(prims.fma)
def fma(x: Array, y: Array, z: Array) -> Array:
    return x * y + z


@elementwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    gap = end - start
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@context.building_block
def true_divide(x: Array, y: Array) -> Array:
    return x / y


def _nonzero(divisor: Array) -> Array:
    arguments = context.current().node.args
    if not isinstance(arguments[1], int) or arguments[1] == 0:
        context.check(divisor != 0, RuntimeError, "ZeroDivisionError")
    return divisor


@elementwise(aten.div, rounded=1)
def div(x: Array, y: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode is None:
        return complex_functions.quotient(x, y) if is_complex(x.dtype) else true_divide(x, y)
    if is_exact(x.dtype):
        return truncating_divide(x, y)
    return jnp.trunc(cast(true_divide(x, y), context.result_dtype()))


@elementwise(prims.div)
def truncating_divide(x: Array, y: Array) -> Array:
    if is_exact(x.dtype):
        return lax.div(*jnp.broadcast_arrays(x, _nonzero(y)))
    return true_divide(x, y)


@elementwise(aten.floor_divide, rounded=1)
def floor_divide(x: Array, y: Array) -> Array:
    if is_exact(x.dtype):
        return jnp.floor_divide(x, _nonzero(y))
    rest = jnp.fmod(x, y)
    quotient = true_divide(x - rest, y) - ((rest != 0) & ((y < 0) != (rest < 0)))
    floored = jnp.floor(quotient)
    floored += quotient - floored > 0.5
    exact = true_divide(x, y)
    return jnp.where(y == 0, exact, jnp.where(quotient == 0, jnp.copysign(0, exact), floored))


@elementwise(aten.fmod, prims.fmod, rounded=2)
def fmod(x: Array, y: Array) -> Array:
    return jnp.fmod(x, _nonzero(y) if is_exact(x.dtype) else y)


@elementwise(aten.remainder, prims.remainder, rounded=2)
def remainder(x: Array, y: Array) -> Array:
    rest = fmod(x, y)
    return jnp.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@pointwise(aten.pow, prims.pow)
def pow_(base: Any, exponent: Any) -> Array:
    x = for_compute(rounded_operand(base))
    if x.dtype == np.bool_:
        return x | ~cast(exponent, np.bool_)
    if is_exact(x.dtype):
        given = context.current().node.args[1]
        if isinstance(given, Node) and nodes.is_number(given):  # a tensor may be negative
            exponent = jnp.asarray(exponent)
            context.check(
                exponent >= 0, RuntimeError, "integers have no negative power {}", exponent
            )
        return _integer_power(x, cast(exponent, x.dtype))
    if isinstance(exponent, int | float):
        if exponent in (-2, -1, 0, 1, 2, 3):
            return lax.integer_pow(x, int(exponent))
        if abs(exponent) == 0.5:
            return jnp.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    x, y = jnp.broadcast_arrays(x, for_compute(rounded_operand(exponent)))
    return jnp.where(y == 0, 1, lax.pow(x, y)) if is_complex(x.dtype) else lax.pow(x, y)


def _integer_power(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)

    def square_and_multiply(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, square = state
        return jnp.where((y >> bit.astype(y.dtype)) & 1, result * square, result), square * square

    result, _ = lax.fori_loop(0, 8 * y.dtype.itemsize, square_and_multiply, (jnp.ones_like(x), x))
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@pointwise(aten.nextafter, prims.nextafter)
def nextafter(x: Array, y: Array) -> Array:
    dtype = context.result_dtype()
    return jnp.nextafter(cast(x, dtype), cast(y, dtype))


@elementwise(aten.xlogy, rounded=2)
def xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log(y))


@elementwise(aten.special_xlog1py, rounded=2)
def xlog1py(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log1p(y))
