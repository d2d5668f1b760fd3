"""Reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.arithmetic import true_divide
from dynamo_xla.lowering.ops.common import aten, prims, reduction_axes
from dynamo_xla.lowering.promotion import accumulator, cast, for_compute, is_complex, widen, widened
from dynamo_xla.lowering.registry import lowers

Dims = int | Sequence[int] | None


def _count(x: Array, axes: Sequence[int], dtype: Any) -> Array:
    return cast(math.prod(x.shape[axis] for axis in axes), dtype)


def centred(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean, and the sum of the squared gaps from it. Both keep the reduced dimensions.

    The first mean's rounding error is measured and taken out, so equal values have no spread.
    """
    count = _count(x, axes, x.real.dtype)
    rough = jnp.sum(x, axes, keepdims=True) / count
    error = true_divide(jnp.sum(x - rough, axes, keepdims=True), count)
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    gaps = x - mean
    squares = gaps.real**2 + gaps.imag**2 if is_complex(x.dtype) else gaps * gaps
    return mean, jnp.sum(squares, axes, keepdims=True)


@lowers(aten.sum, prims.sum)
def sum_(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    x = for_compute(x)
    reduce = jnp.any if x.dtype == np.bool_ else total
    return reduce(x, reduction_axes(dims, x.ndim), keepdims=keepdim)


@context.building_block
def total(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A sum in the type of its terms."""
    return jnp.sum(x, axes, x.dtype, keepdims=keepdims)


@lowers(aten.mean)
def mean(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    x = cast(x, widened(context.result_dtype()))
    axes = reduction_axes(dims, x.ndim)
    return true_divide(total(x, axes, keepdim), _count(x, axes, x.real.dtype))


@lowers(aten.prod, prims.prod)
def prod(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    x = for_compute(x)
    axes = reduction_axes(dims, x.ndim)
    if x.dtype == np.bool_:
        return jnp.all(x, axes, keepdims=keepdim)
    return jnp.prod(x, axes, x.dtype, keepdims=keepdim)


@context.building_block
def extreme(reduce: Callable[..., Array], x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """`reduce` is `jnp.max` or `jnp.min`."""
    return reduce(x, axes, keepdims=keepdims)


@lowers(aten.amax, aten.max.default, prims.amax)
def amax(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    return extreme(jnp.max, x, reduction_axes(dims, x.ndim), keepdim)


@lowers(aten.amin, aten.min.default, prims.amin)
def amin(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    return extreme(jnp.min, x, reduction_axes(dims, x.ndim), keepdim)


@lowers(aten.aminmax)
def aminmax(x: Array, *, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@context.building_block
def place_of_extreme(locate: Callable[..., Array], x: Array, axis: int) -> Array:
    return locate(x, axis)


def _register_arg_extreme(index_op: Any, pair_op: Any, locate: Callable[..., Array]) -> None:
    @lowers(index_op)
    def index(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        if dim is None or not x.ndim:
            return place_of_extreme(locate, x.ravel(), 0).reshape((1,) * x.ndim * keepdim)
        at = place_of_extreme(locate, x, dim % x.ndim)
        return jnp.expand_dims(at, dim) if keepdim else at

    @lowers(pair_op)
    def value_and_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        x = jnp.atleast_1d(x)
        at = jnp.expand_dims(place_of_extreme(locate, x, dim % x.ndim), dim)
        shape = context.result_shape()
        return jnp.take_along_axis(x, at, dim, mode="clip").reshape(shape), at.reshape(shape)


_register_arg_extreme(aten.argmax, aten.max.dim, jnp.argmax)
_register_arg_extreme(aten.argmin, aten.min.dim, jnp.argmin)


def _logical(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        # Here alone, an empty list means no dimensions.
        axes = () if dims in ([], ()) else reduction_axes(dims, x.ndim)
        return reduce(cast(x, np.bool_), axes, keepdims=keepdim)

    return rule


lowers(aten.any, aten._is_any_true)(_logical(jnp.any))
lowers(aten.all, aten._is_all_true)(_logical(jnp.all))


@lowers(aten.var_mean.correction)
def var_mean(
    x: Array, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    axes = reduction_axes(dims, x.ndim)
    centre, squares = centred(cast(x, accumulator(x.dtype)), axes)
    freedom = jnp.maximum(
        _count(x, axes, squares.dtype) - (1 if correction is None else correction), 0
    )
    shape = context.result_shape()
    return (squares / freedom).reshape(shape), centre.reshape(shape)


@lowers(aten.var.correction)
def var(x: Array, dims: Dims = None, **options: Any) -> Array:
    return var_mean(x, dims, **options)[0]


@lowers(prims.var)
def prims_var(x: Array, dims: Dims, correction: float = 1, **dtype: Any) -> Array:
    return var(x, dims, correction=correction)


@lowers(aten.std.correction)
def std(x: Array, dims: Dims = None, **options: Any) -> Array:
    return jnp.sqrt(var(x, dims, **options))


@lowers(aten.std_mean.correction)
def std_mean(x: Array, dims: Dims = None, **options: Any) -> tuple[Array, Array]:
    variance, centre = var_mean(x, dims, **options)
    return jnp.sqrt(variance), centre


@lowers(aten.linalg_vector_norm)
def vector_norm(
    x: Array, order: float = 2, dims: Dims = None, keepdim: bool = False, **dtype: Any
) -> Array:
    size = for_compute(jnp.abs(x)) if is_complex(x.dtype) else jnp.abs(for_compute(x))
    axes = reduction_axes(dims, x.ndim)
    if abs(order) == np.inf:
        return (amax if order > 0 else amin)(size, axes, keepdim)
    if order == 0:
        return jnp.sum(size != 0, axes, keepdims=keepdim)
    if math.prod(x.shape[axis] for axis in axes) == 1:  # its power might overflow
        return jnp.sum(size, axes, keepdims=keepdim)
    if order == 2:
        return jnp.sqrt(jnp.sum(size * size, axes, keepdims=keepdim))
    return jnp.sum(size**order, axes, keepdims=keepdim) ** (1 / order)


@lowers(aten.histc)
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    x = widen(x).ravel()
    low, high = cast(min, x.dtype), cast(max, x.dtype)
    if min == max and x.size:
        low, high = amin(x), amax(x)
    context.check(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "the range is not finite")
    low, high = low - (low == high), high + (low == high)
    slot = jnp.minimum(true_divide((x - low) * bins, high - low).astype(np.int64), bins - 1)
    return jnp.zeros(bins, np.int64).at[slot].add((x >= low) & (x <= high), mode="drop")
