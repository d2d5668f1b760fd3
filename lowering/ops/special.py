"""Special functions."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from dynamo_xla.lowering.ops.common import (
    aten,
    elementwise,
    prims,
)
from dynamo_xla.lowering.padding.rules import (
    broadcasting,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, for_compute
from dynamo_xla.lowering.registry import lowers

#: Beyond this power XLA's zeta overflows, and all but its first terms underflow.
_STEEP = 500
#: Beyond this one the coefficients of eager's series overflow, and it gives NaN.
_OVERFLOWING = 2.5e13


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute a function in float64. XLA's float32 series are several digits short of torch's."""

    @functools.wraps(function)
    def rule(*operands: Array) -> Array:
        return function(*jnp.broadcast_arrays(*(cast(x, "d") for x in operands)))

    return rule


def _erfcx(x: Array) -> Array:
    tail = 1 / (2 * x * x)
    series = 1 + tail * (
        -1 + tail * (3 + tail * (-15 + tail * (105 + tail * (-945 + 10395 * tail))))
    )
    return jnp.where(x < 25, jnp.exp(x * x) * lax.erfc(x), series / (x * math.sqrt(math.pi)))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(np.inf, -x), lax.digamma(x))


def _zeta(power: Array, q: Array) -> Array:
    """The Hurwitz zeta function.

    XLA's series holds only for positive `q`, so earlier terms are summed.
    """
    at_pole = (q <= 0) & (q == jnp.floor(q))
    undefined = (power < 1) | ((q < 0) & ~at_pole & (power != jnp.floor(power)))

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, q = state
        return total + jnp.where(q < 0, q**-power, 0), q + (q < 0)

    start = jnp.zeros_like(q), jnp.where(at_pole | undefined, 1, q)
    total, q = lax.while_loop(lambda state: jnp.any(state[1] < 0), add_term, start)
    head = sum((q + k) ** -power for k in range(5))
    head = jnp.where((power > _OVERFLOWING) & (q > 1), np.nan, head)
    value = jnp.where(at_pole, np.inf, total + jnp.where(power > _STEEP, head, lax.zeta(power, q)))
    return jnp.where(power == 1, np.inf, jnp.where(undefined, np.nan, value))


def _incomplete_gamma(function: Callable[..., Array], at_zero: int) -> Callable[..., Array]:
    """Add eager's special cases to an incomplete gamma function.

    `at_zero` is its value at x = 0.
    """

    def rule(a: Array, x: Array) -> Array:
        undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | (jnp.isinf(a) & jnp.isinf(x))
        cases = [undefined, a == 0, (x == 0) | jnp.isinf(a), jnp.isinf(x)]
        return jnp.select(cases, [np.nan, 1 - at_zero, at_zero, 1 - at_zero], function(a, x))

    return rule


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


def _spherical_j0(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, jnp.where(x == 0, 1, jnp.sin(x) / x))


elementwise(aten.erf, prims.erf)(lax.erf)
elementwise(aten.erfc, prims.erfc)(lax.erfc)
elementwise(aten.special_i0e, prims.bessel_i0e)(lax.bessel_i0e)
elementwise(aten.special_i1e, prims.bessel_i1e)(lax.bessel_i1e)
elementwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)(_spherical_j0)
elementwise(aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0)(special.i0)
elementwise(aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1)(special.i1)
elementwise(aten.erfinv, prims.erf_inv)(_in_double(lax.erf_inv))
elementwise(aten.special_erfcx, prims.erfcx)(_in_double(_erfcx))
elementwise(aten.special_ndtri, prims.ndtri)(_in_double(special.ndtri))
elementwise(aten.special_log_ndtr)(_in_double(_log_ndtr))
elementwise(aten.lgamma, prims.lgamma)(_in_double(lax.lgamma))
elementwise(aten.digamma, prims.digamma)(_in_double(_digamma))
elementwise(aten.igamma, prims.igamma)(_in_double(_incomplete_gamma(lax.igamma, 0)))
elementwise(aten.igammac, prims.igammac)(_in_double(_incomplete_gamma(lax.igammac, 1)))
elementwise(aten.special_zeta, prims.zeta)(_in_double(_zeta))


@lowers(aten.polygamma)
def polygamma(order: int, x: Array) -> Array:
    given = for_compute(x)
    x = cast(given, "d")
    if order == 0:
        return _digamma(x)
    if order == 1:  # reflected as in eager, which makes the poles large but finite
        mirrored = _zeta(jnp.full_like(x, 2), jnp.where(x < 0.5, 1 - x, x))
        return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * given)) ** 2 - mirrored, mirrored)
    # Eager rounds the first term, which shows where the terms on both sides of 0 cancel.
    first = x ** -(order + 1)
    rounding = jnp.nan_to_num(cast(cast(first, given.dtype), "d") - first, posinf=0, neginf=0)
    series = _zeta(jnp.full_like(x, order + 1), x) + rounding
    return (-1) ** (order + 1) * float(math.factorial(order)) * series


padding_rule(aten.polygamma)(broadcasting)
