"""Reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.arithmetic import true_divide
from dynamo_xla.lowering.ops.common import (
    aten,
    prims,
    reduction_axes,
)
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    FREE,
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    renumbered,
)
from dynamo_xla.lowering.promotion import (
    accumulator,
    cast,
    for_compute,
    highest,
    is_complex,
    lowest,
    widen,
    widened,
)
from dynamo_xla.lowering.registry import lowers

Dims = int | Sequence[int] | None


def element_count(x: Array, axes: Sequence[int], dtype: Any, valid: Array | None = None) -> Array:
    """How many elements a reduction takes. `valid` marks the true ones along padded `axes`."""
    if valid is None:
        return cast(math.prod(x.shape[axis] for axis in axes), dtype)
    return cast(valid.sum() * math.prod(x.shape[a] for a in axes if valid.shape[a] == 1), dtype)


def mean_and_squares(
    x: Array, axes: tuple[int, ...], valid: Array | None = None
) -> tuple[Array, Array]:
    """The mean, and the sum of squared deviations from it. Both keep the reduced dimensions.

    The first mean's rounding error is measured and taken out, so equal values have no variance.
    """
    count = element_count(x, axes, x.real.dtype, valid)
    rough = jnp.sum(x, axes, keepdims=True, where=valid) / count
    error = true_divide(jnp.sum(x - rough, axes, keepdims=True, where=valid), count)
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    centered = x - mean
    squares = centered.real**2 + centered.imag**2 if is_complex(x.dtype) else centered * centered
    return mean, jnp.sum(squares, axes, keepdims=True, where=valid)


def reduction_padding(
    result: Operand, x: Operand, dims: Any, label: Any = FREE, **rest: Any
) -> PaddingRule:
    labels = x.labels(reduction_axes(dims, x.rank), label)
    kept = labels if result.rank == x.rank else [each for each in labels if each != label]
    return PaddingRule({x: labels}, [kept], **{"reduced": [label], **rest})


def _pad_with(identity: Any, *ops: Any) -> None:
    @padding_rule(*ops)
    def reduction(result: Operand, x: Operand, dims: Any = None, *_: Any) -> PaddingRule:
        is_dtype = not isinstance(dims, int | list | tuple)
        return reduction_padding(result, x, None if is_dtype else dims, identity=identity)


@lowers(aten.sum, prims.sum)
def sum_(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    x = for_compute(x)
    reduce = jnp.any if x.dtype == np.bool_ else reduce_sum
    return reduce(x, reduction_axes(dims, x.ndim), keepdims=keepdim)


_pad_with(0, aten.sum, prims.sum)


@context.building_block
def reduce_sum(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A sum in the type of its terms."""
    return jnp.sum(x, axes, x.dtype, keepdims=keepdims)


@lowers(aten.mean)
def mean(
    x: Array, dims: Dims = None, keepdim: bool = False, *, valid: Array | None = None, **dtype: Any
) -> Array:
    x = cast(x, widened(context.result_dtype()))
    axes = reduction_axes(dims, x.ndim)
    return true_divide(reduce_sum(x, axes, keepdim), element_count(x, axes, x.real.dtype, valid))


@padding_rule(aten.mean)
def mean_padding(result: Operand, x: Operand, dims: Any = None, *_: Any) -> PaddingRule:
    axes = reduction_axes(dims if isinstance(dims, list | tuple) else None, x.rank)
    return reduction_padding(result, x, axes, lower=lambda op: op.plain(valid=op[x].validity(axes)))


@lowers(aten.prod, prims.prod)
def prod(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    x = for_compute(x)
    axes = reduction_axes(dims, x.ndim)
    if x.dtype == np.bool_:
        return jnp.all(x, axes, keepdims=keepdim)
    return jnp.prod(x, axes, x.dtype, keepdims=keepdim)


_pad_with(1, aten.prod, prims.prod)


@context.building_block
def reduce_minmax(
    reduce: Callable[..., Array], x: Array, axes: tuple[int, ...], keepdims: bool
) -> Array:
    """Reduce with `jnp.max` or `jnp.min`."""
    return reduce(x, axes, keepdims=keepdims)


@lowers(aten.amax, aten.max.default, prims.amax)
def amax(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    return reduce_minmax(jnp.max, x, reduction_axes(dims, x.ndim), keepdim)


_pad_with(lowest, aten.amax, aten.max.default, prims.amax)


@lowers(aten.amin, aten.min.default, prims.amin)
def amin(x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    return reduce_minmax(jnp.min, x, reduction_axes(dims, x.ndim), keepdim)


_pad_with(highest, aten.amin, aten.min.default, prims.amin)


@lowers(aten.aminmax)
def aminmax(x: Array, *, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@padding_rule(aten.aminmax)
def aminmax_padding(result: Operand, x: Operand, dim: int | None, keepdim: bool) -> PaddingRule:
    return reduction_padding(result, x, dim, reduced=(), checked=[x])


@context.building_block
def argminmax(locate: Callable[..., Array], x: Array, axis: int) -> Array:
    return locate(x, axis)


def _register_argminmax(index_op: Any, pair_op: Any, locate: Callable[..., Array]) -> None:
    @lowers(index_op)
    def index(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        if dim is None or not x.ndim:
            return argminmax(locate, x.ravel(), 0).reshape((1,) * x.ndim * keepdim)
        at = argminmax(locate, x, dim % x.ndim)
        return jnp.expand_dims(at, dim) if keepdim else at

    @lowers(pair_op)
    def value_and_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        x = jnp.atleast_1d(x)
        at = jnp.expand_dims(argminmax(locate, x, dim % x.ndim), dim)
        shape = context.result_shape()
        return jnp.take_along_axis(x, at, dim, mode="clip").reshape(shape), at.reshape(shape)


_register_argminmax(aten.argmax, aten.max.dim, jnp.argmax)
_register_argminmax(aten.argmin, aten.min.dim, jnp.argmin)


def _pad_argminmax_with(identity: Any, *ops: Any) -> None:
    @padding_rule(*ops)
    def position(result: Operand, x: Operand, dim: int | None, keepdim: bool) -> PaddingRule:
        def in_all(op: PaddedOp) -> Array:
            shape = [op[x].size(d) for d in range(x.rank)]
            return renumbered(op.plain(), *zip(*((n.extent, n.true) for n in shape), strict=True))

        lower = in_all if dim is None else None
        return reduction_padding(result, x, dim, ORDERED, identity=identity, lower=lower)


_pad_argminmax_with(lowest, aten.argmax, aten.max.dim)


_pad_argminmax_with(highest, aten.argmin, aten.min.dim)


def _logical(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        # Here alone, an empty list means no dimensions.
        axes = () if dims in ([], ()) else reduction_axes(dims, x.ndim)
        return reduce(cast(x, np.bool_), axes, keepdims=keepdim)

    return rule


lowers(aten.any, aten._is_any_true)(_logical(jnp.any))
lowers(aten.all, aten._is_all_true)(_logical(jnp.all))


def _pad_logical_with(identity: bool, *ops: Any) -> None:
    @padding_rule(*ops)
    def reduction(result: Operand, x: Operand, dims: Any = None, *_: Any) -> PaddingRule:
        if isinstance(dims, list | tuple) and not dims:  # here alone, that means none
            return PaddingRule({x: x.labels()}, [x.labels()])
        return reduction_padding(result, x, dims, identity=identity)


_pad_logical_with(False, aten.any, aten._is_any_true)


_pad_logical_with(True, aten.all, aten._is_all_true)


@lowers(aten.var_mean.correction)
def var_mean(
    x: Array,
    dims: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    valid: Array | None = None,
) -> tuple[Array, Array]:
    axes = reduction_axes(dims, x.ndim)
    centre, squares = mean_and_squares(cast(x, accumulator(x.dtype)), axes, valid)
    freedom = jnp.maximum(
        element_count(x, axes, squares.dtype, valid) - (1 if correction is None else correction), 0
    )
    shape = context.result_shape()
    return (squares / freedom).reshape(shape), centre.reshape(shape)


@lowers(aten.var.correction)
def var(x: Array, dims: Dims = None, **options: Any) -> Array:
    return var_mean(x, dims, **options)[0]


@lowers(prims.var)
def prims_var(
    x: Array, dims: Dims, correction: float = 1, *, valid: Array | None = None, **dtype: Any
) -> Array:
    return var(x, dims, correction=correction, valid=valid)


@lowers(aten.std.correction)
def std(x: Array, dims: Dims = None, **options: Any) -> Array:
    return jnp.sqrt(var(x, dims, **options))


@lowers(aten.std_mean.correction)
def std_mean(x: Array, dims: Dims = None, **options: Any) -> tuple[Array, Array]:
    variance, centre = var_mean(x, dims, **options)
    return jnp.sqrt(variance), centre


padding_rule(
    prims.var, *(op.correction for op in (aten.var, aten.std, aten.var_mean, aten.std_mean))
)(mean_padding)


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


@padding_rule(aten.linalg_vector_norm)
def vector_norm_padding(
    result: Operand, x: Operand, order: Any, dims: Any, *_: Any
) -> PaddingRule | None:
    if not isinstance(order, int | float):
        return None
    return reduction_padding(result, x, dims, identity=np.inf if order < 0 else 0)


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


@padding_rule(aten.histc)
def histc_padding(
    result: Operand, x: Operand, bins: Any, low: Any, high: Any
) -> PaddingRule | None:
    if low == high or not x.example.is_floating_point():
        return None
    return PaddingRule({x: [FREE] * x.rank}, [[EXACT]], reduced=[FREE], identity=np.nan, checked=())
