"""Functions of complex numbers, with eager's results at zeros, infinities and NaN.

Eager has C's functions (annex G of its standard) and formulas made of them. XLA gives NaN for
most of these points, and ignores the sign of a zero on the square root's cut.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Function = Callable[[Array], Array]


def quotient(x: Array, y: Array) -> Array:
    """Complex division, by Smith's formula."""
    is_wide = jnp.abs(y.real) >= jnp.abs(y.imag)
    maximum, minimum = jnp.where(is_wide, y.real, y.imag), jnp.where(is_wide, y.imag, y.real)
    ratio = minimum / maximum
    scale = 1 / (maximum + minimum * ratio)
    real = jnp.where(is_wide, x.real + x.imag * ratio, x.real * ratio + x.imag) * scale
    imaginary = jnp.where(is_wide, x.imag - x.real * ratio, x.imag * ratio - x.real) * scale
    by_zero = lax.complex(x.real * np.inf, x.imag * np.inf)
    return jnp.where(y == 0, by_zero, lax.complex(real, imaginary))


def _reciprocal(z: Array) -> Array:
    return quotient(jnp.ones((), z.dtype), z)


def _times(z: Array, factor: float) -> Array:
    """Scale the real and imaginary parts apart, so that an infinity in one spares the other."""
    return lax.complex(z.real * factor, z.imag * factor)


def _infinite_with(z: Array, size: Array) -> Array:
    """Make a result infinite where either part of the operand is.

    One infinite part makes a number infinitely large, even if the other is NaN.
    """
    return jnp.where(jnp.isinf(z.real) | jnp.isinf(z.imag), np.inf, size)


def _exp(z: Array) -> Array:
    y = jnp.exp(z)
    y = lax.complex(jnp.where((z.real == np.inf) & jnp.isnan(y.real), np.inf, y.real), y.imag)
    return jnp.where(z.real == -np.inf, 0, y)


def _expm1(z: Array) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2
    return lax.complex(real, jnp.exp(z.real) * jnp.sin(z.imag))


def _log(z: Array) -> Array:
    y = jnp.log(z)
    return lax.complex(_infinite_with(z, y.real), y.imag)


def _sqrt(z: Array) -> Array:
    y, is_far = jnp.sqrt(lax.complex(z.real, jnp.abs(z.imag))), jnp.isinf(z.imag)
    real = jnp.where(is_far | (z.real == np.inf), np.inf, y.real)
    imaginary = jnp.where(is_far | (z.real == -np.inf), np.inf, y.imag)
    return lax.complex(real, jnp.copysign(imaginary, z.imag))


def _parts(z: Array, is_hyperbolic: bool) -> tuple[Array, Array]:
    """The part along which the function grows, and that along which it repeats."""
    return (z.real, z.imag) if is_hyperbolic else (z.imag, z.real)


def _odd(function: Function, *, is_hyperbolic: bool) -> Function:
    def odd(z: Array) -> Array:
        growing, repeating = _parts(z, is_hyperbolic)
        first, second = _parts(function(z), is_hyperbolic)
        first = jnp.where(jnp.isinf(growing) & jnp.isnan(first), np.inf, first)
        first = jnp.where(jnp.isnan(first) & (growing == 0), growing, first)
        second = jnp.where(repeating == 0, repeating, second)
        return lax.complex(first, second) if is_hyperbolic else lax.complex(second, first)

    return odd


def _even(function: Function, *, is_hyperbolic: bool) -> Function:
    def even(z: Array) -> Array:
        y, (growing, repeating) = function(z), _parts(z, is_hyperbolic)
        real = jnp.where(jnp.isinf(growing) & jnp.isnan(y.real), np.inf, y.real)
        is_on_an_axis = (growing == 0) | (repeating == 0)
        return lax.complex(real, jnp.where(is_on_an_axis & jnp.isnan(y.imag), 0, y.imag))

    return even


BY_NAME: dict[str, Function] = {
    "abs": lambda z: _infinite_with(z, jnp.abs(z)),
    "cos": _even(jnp.cos, is_hyperbolic=False),
    "cosh": _even(jnp.cosh, is_hyperbolic=True),
    "exp": _exp,
    "exp2": lambda z: _exp(_times(z, math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _times(_log(z), 1 / math.log(2)),
    "log10": lambda z: _times(_log(z), 1 / math.log(10)),
    "reciprocal": _reciprocal,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "sigmoid": lambda z: _reciprocal(1 + _exp(-z)),
    "sin": _odd(jnp.sin, is_hyperbolic=False),
    "sinh": _odd(jnp.sinh, is_hyperbolic=True),
    "sqrt": _sqrt,
    "tan": _odd(jnp.tan, is_hyperbolic=False),
    "tanh": _odd(jnp.tanh, is_hyperbolic=True),
}
