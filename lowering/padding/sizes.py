"""A padded size, and where the true elements of a dimension lie.

Merging [batch, length] moves nothing, so padding then lies between the rows. A dimension is
therefore a tuple of factors, an `Axis`; within each factor the true elements come first.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array, lax

from dynamo_xla.lowering import context


@dataclass(frozen=True)
class Size:
    #: In padded symbols only.
    expr: Any
    #: Its value at the bucket.
    extent: Any
    #: Its value in this call: an array if the size is padded.
    true: Any = field(compare=False)

    @classmethod
    def fixed(cls, value: int) -> "Size":
        return cls(sympy.Integer(value), value, value)

    @property
    def is_padded(self) -> bool:
        return not self.expr.is_Integer

    def __mul__(self, other: "Size") -> "Size":
        if 1 in (self.extent, other.extent):
            return self if other.extent == 1 else other
        return Size(self.expr * other.expr, self.extent * other.extent, self.true * other.true)

    def divided_by(self, other: "Size") -> "Size | None":
        """The quotient of two sizes, or None unless their expressions prove that it is whole."""
        quotient = _quotient(self.expr, other.expr)
        if quotient is None:
            return None
        if quotient.is_Integer:
            return Size.fixed(int(quotient))
        return Size(quotient, self.extent // other.extent, self.true // other.true)


Axis = tuple[Size, ...]


@functools.lru_cache(maxsize=4096)
def _quotient(dividend: Any, divisor: Any) -> Any:
    quotient = sympy.factor(dividend) / sympy.factor(divisor)
    return quotient if quotient.as_numer_denom()[1] == 1 else None


def size_product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, Size.fixed(1))


def merged(factors: Iterable[Size]) -> Axis:
    """An axis with as few factors as can be: one that is not padded joins the one before it."""
    axis: list[Size] = []
    for factor in factors:
        if axis and not factor.is_padded:
            axis[-1] *= factor
        elif factor.extent != 1:
            axis.append(factor)
    return tuple(axis)


def extent_of(axis: Axis) -> int:
    return math.prod(factor.extent for factor in axis)


def is_padded(axis: Axis) -> bool:
    return any(factor.is_padded for factor in axis)


def are_alike(one: Axis, other: Axis) -> bool:
    """Whether two arrangements of the same elements have them in the same positions."""
    return len(one) == len(other) and all(map(_are_equal, one[1:], other[1:]))


def _are_equal(one: Size, other: Size) -> bool:
    return one == other or _quotient(one.expr, other.expr) == 1


def common_start(one: Axis, other: Axis) -> int:
    equal = [*map(_are_equal, one, other), False]
    return equal.index(False)


def _once(make: Callable[..., Array]) -> Callable[..., Array]:
    """Make an index array once per graph, and materialise it.

    Fused into each reader it costs far more.
    """

    @functools.wraps(make)
    def stored(*axes: Axis) -> Array:
        if (known := context.noted(make, axes)) is None:
            known = lax.optimization_barrier(make(*axes))
            context.note(make, axes, known)
        return known

    return stored


def _digits(axis: Axis) -> Sequence[Array]:
    extents = [factor.extent for factor in axis]
    return jnp.indices(extents, np.int32 if math.prod(extents) < 2**31 else np.int64, sparse=True)


def _flattened(digits: Sequence[Any], sizes: Sequence[Any]) -> Array:
    flat = digits[0]
    for digit, size in zip(digits[1:], sizes[1:], strict=True):
        flat = flat * jnp.asarray(size, flat.dtype) + digit
    return flat


def renumbered(flat: Array, old: Sequence[Any], new: Sequence[Any]) -> Array:
    """A row-major position among sizes `old`, as the position of that element among `new`."""
    digits: list[Array] = []
    for size in reversed(old[1:]):
        size = jnp.asarray(size, flat.dtype)
        digits.insert(0, lax.rem(flat, size))
        flat = lax.div(flat, size)
    return _flattened([flat, *digits], new)


@_once
def validity(axis: Axis) -> Array:
    """For each slot, whether it holds a true element."""
    each = (digit < factor.true for digit, factor in zip(_digits(axis), axis, strict=True))
    return functools.reduce(operator.and_, each).ravel()


@_once
def true_positions(axis: Axis) -> Array:
    """For each slot, where eager has its element."""
    return _flattened(_digits(axis), [factor.true for factor in axis]).ravel()


@_once
def nearest_true_slots(axis: Axis) -> Array:
    pairs = zip(_digits(axis), axis, strict=True)
    digits = [jnp.minimum(digit, jnp.asarray(f.true - 1, digit.dtype)) for digit, f in pairs]
    return _flattened(digits, [factor.extent for factor in axis]).ravel()


@_once
def slots_in(source: Axis, target: Axis) -> Array:
    """For each slot of `target`, the slot of `source` that has the same element."""
    true_sizes, extents = [f.true for f in source], [f.extent for f in source]
    return jnp.minimum(
        renumbered(true_positions(target), true_sizes, extents), extent_of(source) - 1
    )


@_once
def true_slots(axis: Axis) -> Array:
    """The slot of each true element. After those comes the last slot, which is then padding."""
    whole = size_product(axis)
    return jnp.where(validity((whole,)), slots_in(axis, (whole,)), whole.extent - 1)
