"""Orthogonal polynomials, whose degree is a tensor too."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops.common import aten, elementwise

Family = Callable[[Array, Array], Array]
#: Above this degree, a Chebyshev polynomial between -1 and 1 is a cosine and not a loop.
_HIGH_DEGREE = 8


def _by_recurrence(
    first: Array, step: Callable[[Array, Array, Array], Array], degree: Array
) -> Array:
    """Evaluate a polynomial from its degree-1 member and `step(k, P[k], P[k-1]) = P[k+1]`.

    It ends early at NaN.
    """
    first, degree = jnp.broadcast_arrays(first, jnp.trunc(degree))
    degree = jnp.where(jnp.abs(degree) < 2.0**63, degree, -1)  # as eager's cast to an integer

    def is_open(state: tuple[Array, ...]) -> Array:
        return (state[0] < degree) & ~jnp.isnan(state[1])

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, now, before = state
        return k + 1, jnp.where(is_open(state), step(k.astype(now.dtype), now, before), now), now

    start: tuple[Array, ...] = jnp.int64(1), first, jnp.ones_like(first)
    value = lax.while_loop(lambda state: is_open(state).any(), advance, start)[1]
    return jnp.where(degree >= 1, value, jnp.where(degree == 0, 1, 0))


def _has_closed_form(where: Array, degree: Array) -> Array:
    return where & (degree >= 0) & (degree < 2.0**63)


def _sign(x: Array, degree: Array) -> Array:
    return jnp.where((x < 0) & (degree % 2 == 1), -1, 1).astype(x.dtype)


def _chebyshev(first: Callable[[Array], Array], of_angle: Family, at_the_ends: Family) -> Family:
    def rule(x: Array, degree: Array) -> Array:
        degree = jnp.trunc(degree)
        is_end = _has_closed_form(jnp.abs(x) == 1, degree)
        is_high = _has_closed_form((jnp.abs(x) < 1) & (degree > _HIGH_DEGREE), degree)
        low_degree = jnp.where(is_end | is_high, 0, degree)
        value = _by_recurrence(first(x), lambda k, now, before: 2 * x * now - before, low_degree)
        angle = jnp.arccos(x.astype(np.float64)).astype(x.dtype)
        value = jnp.where(is_high, of_angle(angle, degree), value)
        return jnp.where(is_end, _sign(x, degree) * at_the_ends(x, degree), value)

    return rule


def _shifted(family: Family) -> Family:
    return lambda x, degree: family(2 * x - 1, degree)


for _kind, _family in {
    "t": _chebyshev(lambda x: x, lambda a, n: jnp.cos(n * a), lambda x, n: jnp.ones_like(x)),
    "u": _chebyshev(
        lambda x: 2 * x, lambda a, n: jnp.sin((n + 1) * a) / jnp.sin(a), lambda x, n: n + 1
    ),
    "v": _chebyshev(
        lambda x: 2 * x - 1,
        lambda a, n: jnp.cos((n + 0.5) * a) / jnp.cos(a / 2),
        lambda x, n: jnp.where(x > 0, 1, 2 * n + 1),
    ),
    "w": _chebyshev(
        lambda x: 2 * x + 1,
        lambda a, n: jnp.sin((n + 0.5) * a) / jnp.sin(a / 2),
        lambda x, n: jnp.where(x > 0, 2 * n + 1, 1),
    ),
}.items():
    elementwise(getattr(aten, f"special_chebyshev_polynomial_{_kind}"))(_family)
    elementwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"))(_shifted(_family))


@elementwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Array, degree: Array) -> Array:
    degree = jnp.where(_has_closed_form(x == 0, degree), 0, degree)
    return _by_recurrence(1 - x, lambda k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1), degree)


@elementwise(aten.special_legendre_polynomial_p)
def legendre(x: Array, degree: Array) -> Array:
    degree = jnp.trunc(degree)
    degree = jnp.where(_has_closed_form(jnp.abs(x) == 1, degree), degree % 2, degree)
    return _by_recurrence(x, lambda k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1), degree)
