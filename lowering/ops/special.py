"""Special functions."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from dynamo_xla.lowering.ops.common import aten, elementwise, prims
from dynamo_xla.lowering.promotion import cast, for_compute
from dynamo_xla.lowering.registry import lowers


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    """XLA's single-precision series for these are several digits short of torch's."""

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
    """Hurwitz's. XLA's series holds only for positive `q`, so the terms up to there are summed."""
    at_pole = (q <= 0) & (q == jnp.floor(q))
    undefined = (power < 1) | ((q < 0) & ~at_pole & (power != jnp.floor(power)))

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, q = state
        return total + jnp.where(q < 0, q**-power, 0), q + (q < 0)

    start = jnp.zeros_like(q), jnp.where(at_pole | undefined, 1, q)
    total, q = lax.while_loop(lambda state: jnp.any(state[1] < 0), add_term, start)
    value = jnp.where(at_pole, np.inf, total + lax.zeta(power, q))
    return jnp.where(power == 1, np.inf, jnp.where(undefined, np.nan, value))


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
elementwise(aten.igamma, prims.igamma)(_in_double(lax.igamma))
elementwise(aten.igammac, prims.igammac)(_in_double(lax.igammac))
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
    return (
        (-1) ** (order + 1) * float(math.factorial(order)) * _zeta(jnp.full_like(x, order + 1), x)
    )


def _polynomial(
    first: Callable[[Array], Array], step: Callable[[Array, Array, Array, Array], Array]
) -> Callable[[Array, Array], Array]:
    """A family given by its degree-1 member and `step(x, k, P[k], P[k-1]) = P[k+1]`."""

    def rule(x: Array, degree: Array) -> Array:
        x, degree = jnp.broadcast_arrays(x, jnp.trunc(degree))

        def advance(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            now, before = state
            following = step(x, k.astype(x.dtype), now, before)
            return jnp.where(k < degree, following, now), now

        top = jnp.max(jnp.where(jnp.isfinite(degree), degree, 0)).astype(np.int64)
        value, _ = jax.lax.fori_loop(1, top, advance, (first(x), jnp.ones_like(x)))
        return jnp.where(degree >= 1, value, jnp.where(degree == 0, 1, 0))

    return rule


def _chebyshev(first: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return _polynomial(first, lambda x, k, now, before: 2 * x * now - before)


def _shifted(family: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, degree: family(2 * x - 1, degree)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    _family = _chebyshev(_first)
    elementwise(getattr(aten, f"special_chebyshev_polynomial_{_kind}"))(_family)
    elementwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"))(_shifted(_family))
elementwise(aten.special_laguerre_polynomial_l)(
    _polynomial(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
)
elementwise(aten.special_legendre_polynomial_p)(
    _polynomial(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
)
