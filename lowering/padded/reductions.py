"""Reductions, softmax, scans and sorting: junk becomes an element that changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import reductions, sorting
from dynamo_xla.lowering.ops.arithmetic import true_divide
from dynamo_xla.lowering.ops.common import across, aten, prims, reduction_axes
from dynamo_xla.lowering.padded import sizes
from dynamo_xla.lowering.padded.arrays import Padded
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    FREE,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    leaves,
    treats,
)
from dynamo_xla.lowering.promotion import (
    accumulator,
    cast,
    highest,
    is_complex,
    is_float,
    lowest,
    widened,
)

Average = Callable[[Array], Array]


def _reducing(result: Operand, x: Operand, dims: Any, label: Any = FREE, **rest: Any) -> Treatment:
    labels = x.labels(reduction_axes(dims, x.rank), label)
    kept = labels if result.rank == x.rank else [each for each in labels if each != label]
    return Treatment({x: labels}, [kept], **{"mixed": [label], **rest})


def _register(neutral: Any, *ops: Any) -> None:
    @treats(*ops)
    def reduction(result: Operand, x: Operand, dims: Any = None, *_: Any) -> Treatment:
        is_dtype = not isinstance(dims, int | list | tuple)
        return _reducing(result, x, None if is_dtype else dims, neutral=neutral)


_register(0, aten.sum, prims.sum)
_register(1, aten.prod, prims.prod)
_register(lowest, aten.amax, aten.max.default, prims.amax)
_register(highest, aten.amin, aten.min.default, prims.amin)


def _register_logical(neutral: bool, *ops: Any) -> None:
    @treats(*ops)
    def reduction(result: Operand, x: Operand, dims: Any = None, *_: Any) -> Treatment:
        if isinstance(dims, list | tuple) and not dims:  # here alone, that means none
            return Treatment({x: x.labels()}, [x.labels()])
        return _reducing(result, x, dims, neutral=neutral)


_register_logical(False, aten.any, aten._is_any_true)
_register_logical(True, aten.all, aten._is_all_true)


@treats(aten.aminmax)
def aminmax(result: Operand, x: Operand, dim: int | None, keepdim: bool) -> Treatment:
    return _reducing(result, x, dim, mixed=(), checked=[x])


@treats(aten.linalg_vector_norm)
def vector_norm(result: Operand, x: Operand, order: Any, dims: Any, *_: Any) -> Treatment | None:
    if not isinstance(order, int | float):
        return None
    return _reducing(result, x, dims, neutral=np.inf if order < 0 else 0)


def _register_position(neutral: Any, *ops: Any) -> None:
    @treats(*ops)
    def position(result: Operand, x: Operand, dim: int | None, keepdim: bool) -> Treatment:
        def in_all(op: Lowering) -> Array:
            shape = [op[x].size(d) for d in range(x.rank)]
            return sizes.renumbered(
                op.plain(), *zip(*((n.extent, n.true) for n in shape), strict=True)
            )

        lower = in_all if dim is None else None
        return _reducing(result, x, dim, ORDERED, neutral=neutral, lower=lower)


_register_position(lowest, aten.argmax, aten.max.dim)
_register_position(highest, aten.argmin, aten.min.dim)


def total(x: Padded, dims: Sequence[int]) -> Array:
    """It keeps the dimensions."""
    return reductions.total(x.masked(dims, 0), tuple(dims), True) if dims else x.array


def averaging(like: Padded, dims: Sequence[int]) -> Average:
    count = like.count(dims)
    return lambda x: true_divide(total(like.holding(x), dims), cast(count, x.real.dtype))


def moments(x: Array, average: Average) -> tuple[Array, Array]:
    """The mean and the variance. The first mean's rounding error is measured and taken out."""

    def squared_gap(x: Array, mean: Array) -> Array:
        gap = x - mean
        return gap.real**2 + gap.imag**2 if is_complex(x.dtype) else gap * gap

    rough = average(x)
    error = average(across(jnp.subtract, [x, rough]))
    mean = jnp.where(jnp.isfinite(error), rough + error, rough)
    return mean, average(across(squared_gap, [x, mean]))


@treats(aten.mean)
def mean(result: Operand, x: Operand, dims: Any = None, *_: Any) -> Treatment:
    axes = reduction_axes(dims if isinstance(dims, list | tuple) else None, x.rank)

    def lower(op: Lowering) -> Array:
        if not op[x].padded_dims(axes):
            return op.plain()
        wide = cast(op[x].array, widened(context.result_dtype()))
        return averaging(op[x], axes)(wide).reshape(context.result_shape())

    return _reducing(result, x, axes, mixed=(), lower=lower)


def _register_spread(finish: Callable[[Array, Array], Any], *ops: Any) -> None:
    @treats(*ops)
    def spread(result: Operand, x: Operand, dims: Any, correction: Any, *_: Any) -> Treatment:
        axes = reduction_axes(dims, x.rank)

        def lower(op: Lowering) -> Any:
            if not op[x].padded_dims(axes):
                return op.plain()
            array, shape = op[x].array, context.result_shape()
            centre, variance = moments(
                cast(array, accumulator(array.dtype)), averaging(op[x], axes)
            )
            count = cast(op[x].count(axes), variance.dtype)
            freedom = jnp.maximum(count - (1 if correction is None else op.true(correction)), 0)
            return finish((variance * count / freedom).reshape(shape), centre.reshape(shape))

        return _reducing(result, x, axes, mixed=(), lower=lower)


_register_spread(lambda variance, _: variance, aten.var.correction, prims.var)
_register_spread(lambda variance, _: jnp.sqrt(variance), aten.std.correction)
_register_spread(lambda variance, mean: (variance, mean), aten.var_mean.correction)
_register_spread(lambda variance, mean: (jnp.sqrt(variance), mean), aten.std_mean.correction)


@treats(aten.histc)
def histc(result: Operand, x: Operand, bins: Any, low: Any, high: Any) -> Treatment | None:
    if low == high or not x.example.is_floating_point():
        return None
    return Treatment({x: [FREE] * x.rank}, [[EXACT]], mixed=[FREE], neutral=np.nan, checked=())


@treats(aten._softmax, aten._safe_softmax, aten._log_softmax)
def softmax(result: Operand, x: Operand, dim: int, *_: Any) -> Treatment:
    labels = x.labels([dim], "class")
    return Treatment({x: labels}, [labels], mixed=["class"], neutral=lowest)


@treats(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward(result: Operand, grad: Operand, y: Operand, dim: int, *_: Any) -> Treatment:
    labels = y.labels([dim], "class")
    return Treatment({grad: labels, y: labels}, [labels], mixed=["class"])


@treats(aten.cumsum, aten.cumprod, aten.logcumsumexp, aten._logcumsumexp, aten.cummax, aten.cummin)
def scan(result: Operand, x: Operand, dim: int, *_: Any) -> Treatment:
    """Junk comes last, but a target may work on blocks that hold some."""
    labels = x.labels([dim], ORDERED)
    return Treatment({x: labels}, [labels], mixed=[ORDERED])


def _sorted_last(dtype: Any) -> Any:
    """Sorts are stable, so junk also follows the true elements that equal it."""
    return np.nan if is_float(dtype) else highest(dtype)


def _sorting(x: Operand, dim: int, descending: bool, **rest: Any) -> Treatment:
    labels, neutral = x.labels([dim], ORDERED), lowest if descending else _sorted_last
    return Treatment({x: labels}, [labels], mixed=[ORDERED], neutral=neutral, **rest)


@treats(aten.sort.default, aten.sort.stable)
def sort(result: Operand, x: Operand, *options: Any) -> Treatment:
    return _sorting(x, *options[-2:])


@treats(aten.topk)
def topk(result: Operand, x: Operand, k: Any, dim: int, largest: bool, *_: Any) -> Treatment:
    return _sorting(x, dim, largest, shapes=k)


@treats(aten.kthvalue)
def kthvalue(result: Operand, x: Operand, k: Any, dim: int, keepdim: bool) -> Treatment:
    return _reducing(result, x, dim, ORDERED, neutral=_sorted_last, values=k)


def _register_median(packet: Any, *, skips_nan: bool) -> None:
    @treats(packet.dim, packet.default)
    def median(result: Operand, x: Operand, dim: int | None = None, *_: Any) -> Treatment:
        def lower(op: Lowering) -> Any:
            count = op[x].count(reduction_axes(dim, x.rank))

            def rank_in(ordered: Array) -> Array:
                numbers = jnp.minimum(jnp.sum(~jnp.isnan(ordered), -1), count)
                middle = jnp.maximum(numbers - 1, 0) // 2
                return middle if skips_nan else jnp.where(numbers < count, numbers, middle)

            if dim is None:
                return sorting.ranked(op[x].array.ravel(), 0, rank_in)[0]
            return sorting.ranked(op[x].array, dim, rank_in)

        return _reducing(result, x, dim, ORDERED, neutral=_sorted_last, lower=lower)


_register_median(aten.median, skips_nan=False)
_register_median(aten.nanmedian, skips_nan=True)


@treats(aten.bucketize)
def bucketize(result: Operand, values: Any, *_: Any) -> Treatment:
    return Treatment({x: x.labels() for x in leaves(values, Operand)}, [result.labels()])


@treats(aten.searchsorted)
def searchsorted(result: Operand, sequence: Operand, values: Any, *options: Any) -> Treatment:
    operands = {x: x.labels([-1]) for x in leaves([sequence, options], Operand)}
    return Treatment(operands | {x: x.labels() for x in leaves(values, Operand)}, [result.labels()])
