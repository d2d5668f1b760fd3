"""Maximum and average pooling: fixed windows and adaptive ones."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    across,
    along,
    aten,
    checked_index,
    input_gradient,
    per_dim,
)
from dynamo_xla.lowering.ops.taps import Taps, resample_backward
from dynamo_xla.lowering.padding.arrays import Padded, taken
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    renumbered,
)
from dynamo_xla.lowering.promotion import cast, lowest, widen, widened
from dynamo_xla.lowering.registry import Function, lowers

Pair = tuple[Array, Array]
_NO_INDEX = np.iinfo(np.int64).max


class Windows:
    """Windows over `len(pooled)` dimensions of `x`, which `trailing` others follow."""

    def __init__(
        self,
        x: Array,
        trailing: int,
        pooled: Sequence[int],
        kernel: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
    ) -> None:
        rank = len(pooled)
        self.pooled, self.trailing, self.first_axis = pooled, trailing, x.ndim - rank - trailing
        self.sizes = x.shape[self.first_axis :][:rank]
        self.kernel, self.stride, self.padding, self.dilation = (
            per_dim(each, rank) for each in (kernel, stride or kernel, padding, dilation)
        )

    def geometry(self) -> dict[str, Any]:
        """Arguments for `lax.reduce_window`. Ceil mode shows as extra padding at the end."""

        def for_all_axes(values: Sequence[Any], neutral: Any) -> list[Any]:
            return [neutral] * self.first_axis + list(values) + [neutral] * self.trailing

        columns = self.pooled, self.sizes, self.kernel, self.stride, self.padding, self.dilation
        padding = [
            (p, max((out - 1) * s + d * (k - 1) + 1 - size - p, 0))
            for out, size, k, s, p, d in zip(*columns, strict=True)
        ]
        return {
            "window_dimensions": for_all_axes(self.kernel, 1),
            "window_strides": for_all_axes(self.stride, 1),
            "padding": for_all_axes(padding, (0, 0)),
            "window_dilation": for_all_axes(self.dilation, 1),
        }

    def spread(self, table: Any) -> Any:
        """Shape an array over the pooled dimensions to broadcast against `x`."""
        return table.reshape(table.shape + (1,) * self.trailing)


def _by_rank(register: Callable[..., Any], *names: str) -> Callable[[Function], Function]:
    """Register a function for the 2-d and 3-d form of each op. It gets the rank first."""

    def decorate(function: Function) -> Function:
        for name, rank in itertools.product(names, (2, 3)):
            register(getattr(aten, name.format(rank)))(functools.partial(function, rank))
        return function

    return decorate


@context.building_block
def over_planes(x: Array, rank: int, pool: Callable[[Array, int], Any]) -> Any:
    """Call `pool(x, trailing)`. A target may move dimensions behind the `rank` pooled ones."""
    return pool(x, 0)


@context.building_block
def max_pool_values(x: Array, windows: Windows) -> Array:
    return lax.reduce_window(x, lowest(x.dtype), lax.max, **windows.geometry())


def _better(a: Pair, b: Pair) -> Pair:
    """Choose between two (value, index) pairs. The first maximum wins; among NaNs, the last."""
    # Only `lax`: with a bundle's free sizes, a call to a jitted function here crashes the export.
    a_nan, b_nan = lax.ne(a[0], a[0]), lax.ne(b[0], b[0])
    is_tied = lax.bitwise_and(lax.eq(a[0], b[0]), lax.lt(a[1], b[1]))
    wins = lax.bitwise_or(a_nan, lax.bitwise_or(lax.gt(a[0], b[0]), is_tied))
    keep = lax.select(lax.bitwise_and(a_nan, b_nan), lax.gt(a[1], b[1]), wins)
    return lax.select(keep, a[0], b[0]), lax.select(keep, a[1], b[1])


def _flat_positions(sizes: Sequence[int]) -> Array:
    return jnp.arange(math.prod(sizes)).reshape(sizes)


@_by_rank(lowers, "max_pool{}d_with_indices")
def _max_pool(
    rank: int,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array | None]:
    def pool(x: Array, trailing: int) -> tuple[Array, Array | None]:
        pooled = context.result_shape()[-rank:]
        windows = Windows(x, trailing, pooled, kernel, stride, padding, dilation)
        return (
            max_pool_with_indices(x, windows)
            if context.result_is_used(1)
            else (max_pool_values(x, windows), None)
        )

    return over_planes(x, rank, pool)


def _pixels(x: Padded, rank: int) -> tuple[list[Any], list[Any]]:
    """The true sizes of the last dimensions, and their extents."""
    shape = [x.size(dim) for dim in range(-rank, 0)]
    return [size.true for size in shape], [size.extent for size in shape]


@_by_rank(padding_rule, "max_pool{}d_with_indices")
def _max_pool_padding(rank: int, result: Operand, x: Operand, *_: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        values, slots = op.plain()
        if slots is None or not op[x].padded_dims(range(1 - rank, 0)):
            return values, slots
        true_sizes, extents = _pixels(op[x], rank)
        return values, across(lambda at: renumbered(at, extents, true_sizes), [slots])

    labels = x.labels(range(-rank, 0), ORDERED)
    return PaddingRule({x: labels}, [labels], reduced=[ORDERED], identity=lowest, lower=lower)


@context.building_block
def max_pool_with_indices(x: Array, windows: Windows) -> Pair:
    positions = jnp.broadcast_to(windows.spread(_flat_positions(windows.sizes)), x.shape)
    start = lowest(x.dtype), _NO_INDEX
    return lax.reduce_window((x, positions), start, _better, **windows.geometry())


@_by_rank(lowers, "max_pool{}d_with_indices_backward")
def _max_pool_backward(
    rank: int,
    grad: Array,
    x: Array,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Array,
) -> Array:
    windows = Windows(x, 0, grad.shape[-rank:], kernel, stride, padding, dilation)
    return max_pool_grad(widen(grad), indices, windows)


@_by_rank(padding_rule, "max_pool{}d_with_indices_backward")
def _max_pool_backward_padding(
    rank: int, result: Operand, grad: Operand, x: Operand, *rest: Any
) -> PaddingRule:
    indices = rest[-1]

    def lower(op: PaddedOp) -> Any:
        op[grad], op[indices] = (op[each].masked(range(-rank, 0), 0) for each in (grad, indices))
        if op[x].padded_dims(range(1 - rank, 0)):
            true_sizes, extents = _pixels(op[x], rank)
            op[indices] = across(
                lambda at: renumbered(at, true_sizes, extents), [op[indices].array]
            )
        return op.plain()

    labels = x.labels(range(-rank, 0), ORDERED)
    return PaddingRule(dict.fromkeys([grad, x, indices], labels), [labels], lower=lower)


@context.building_block
def max_pool_grad(grad: Array, indices: Array, windows: Windows) -> Array:
    return _scatter_planes(grad, indices, windows.sizes, "add")


def _scatter_planes(values: Array, at: Array, sizes: Sequence[int], method: str) -> Array:
    leading = values.shape[: -len(sizes)]
    planes = math.prod(leading)
    target = jnp.zeros((planes, math.prod(sizes)), values.dtype)
    slots = target.at[jnp.arange(planes)[:, None], at.reshape(planes, -1)]
    return getattr(slots, method)(values.reshape(planes, -1)).reshape(*leading, *sizes)


def _divisors(
    windows: Windows, count_include_pad: bool, divisor: int | None, true_sizes: Any
) -> Any:
    """The number that each window's sum is divided by. A NumPy array unless sizes are padded."""
    xp: Any = np if true_sizes is None else jnp
    counts, sizes = xp.ones((), np.int64), true_sizes or windows.sizes
    columns = windows.pooled, sizes, windows.kernel, windows.stride, windows.padding
    for out, size, k, s, p in zip(*columns, strict=True):
        start, margin = xp.arange(out) * s - p, p if count_include_pad else 0
        covered = xp.minimum(start + k, size + margin) - xp.maximum(start, -margin)
        counts = counts[..., None] * xp.maximum(covered, 1)  # a window may hold only padding
    return xp.full_like(counts, divisor) if divisor else counts


@context.building_block
def sum_pool(x: Array, windows: Windows) -> Array:
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **windows.geometry())


@_by_rank(lowers, "avg_pool{}d")
def _avg_pool(
    rank: int,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    *,
    true_sizes: Any = None,
) -> Array:
    def pool(x: Array, trailing: int) -> Array:
        windows = Windows(x, trailing, context.result_shape()[-rank:], kernel, stride, padding, 1)
        total = sum_pool(widen(x), windows)
        by = windows.spread(_divisors(windows, count_include_pad, divisor, true_sizes))
        return cast(lax.div(total, jnp.broadcast_to(by, total.shape).astype(total.dtype)), x.dtype)

    return over_planes(x, rank, pool)


@_by_rank(lowers, "avg_pool{}d_backward")
def _avg_pool_backward(
    rank: int,
    grad: Array,
    x: Array,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    *,
    true_sizes: Any = None,
) -> Array:
    windows = Windows(x, 0, grad.shape[-rank:], kernel, stride, padding, 1)

    def shares(grad: Array, trailing: int) -> Array:
        by = _divisors(windows, count_include_pad, divisor, true_sizes)
        return widen(grad) / by.reshape(by.shape + (1,) * trailing).astype(widened(grad.dtype))

    taps = {}
    columns = windows.pooled, windows.sizes, windows.kernel, windows.stride, windows.padding
    for axis, (out, size, k, s, p) in enumerate(zip(*columns, strict=True), x.ndim - rank):
        positions = np.arange(out)[:, None] * s - p + np.arange(k)
        taps[axis] = Taps(np.where(positions < size, positions, -1))
    return resample_backward(over_planes(grad, rank, shares), taps, x.shape)


@_by_rank(padding_rule, "avg_pool{}d", "avg_pool{}d_backward")
def _avg_pool_padding(rank: int, result: Operand, *arguments: Any) -> PaddingRule:
    images = leaves(arguments, Operand)  # the input, after the gradient if there is one

    def lower(op: PaddedOp) -> Array:
        x = op[images[-1]]
        return op.plain(true_sizes=_pixels(x, rank)[0] if x.padded_dims(range(-rank, 0)) else None)

    labels = result.labels(range(-rank, 0), ORDERED)
    return PaddingRule(dict.fromkeys(images, labels), [labels], reduced=[ORDERED], lower=lower)


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's positions, padded to one length by repeating its last; and its length."""
    starts = np.arange(count) * size // count
    lengths = -(-np.arange(1, count + 1) * size // count) - starts
    return starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), lengths


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_average(x: Array, pooled: Sequence[int]) -> Array:
    return over_planes(x, len(pooled), functools.partial(_adaptive_means, pooled))


def _adaptive_means(pooled: Sequence[int], x: Array, trailing: int) -> Array:
    x = widen(x)
    for axis, count in enumerate(pooled, x.ndim - len(pooled) - trailing):
        size = x.shape[axis]
        if size % count == 0:
            x = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]).mean(
                axis + 1
            )
            continue
        positions, lengths = _adaptive_windows(size, count)
        inside = np.arange(positions.shape[1]) < lengths[:, None]
        inside = inside.reshape(inside.shape + (1,) * (x.ndim - axis - 1))
        total = jnp.where(inside, jnp.take(x, positions, axis, mode="clip"), 0).sum(axis + 1)
        x = total / along(lengths, axis, x.ndim).astype(x.dtype)
    return x


def _padded_adaptive_means(like: Padded, counts: Sequence[int], x: Array) -> Array:
    for dim, count in enumerate(counts, x.ndim - len(counts)):
        size = like.size(dim)
        starts = jnp.arange(count) * size.true // count
        lengths = -(-jnp.arange(1, count + 1) * size.true // count) - starts
        taps = jnp.arange(min(-(-size.extent // count) + 1, size.extent))
        inside = jnp.expand_dims(taps < lengths[:, None], range(2, x.ndim - dim + 1))
        totals = jnp.where(inside, taken(x, dim, starts[:, None] + taps), 0).sum(dim + 1)
        x = totals / along(lengths, dim, x.ndim).astype(x.dtype)
    return x


@_by_rank(padding_rule, "_adaptive_avg_pool{}d")
def _adaptive_average_padding(rank: int, result: Operand, x: Operand, *_: Any) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        if not op[x].padded_dims(range(-rank, 0)):
            return op.plain()
        return _padded_adaptive_means(op[x], context.result_shape()[-rank:], widen(op[x].array))

    pixels = range(-rank, 0)
    return PaddingRule({x: x.labels(pixels, ORDERED)}, [x.labels(pixels)], lower=lower)


def adaptive_taps(x: Array, pooled: Sequence[int]) -> dict[int, Taps]:
    taps = {}
    for axis, count in enumerate(pooled, x.ndim - len(pooled)):
        positions, lengths = _adaptive_windows(x.shape[axis], count)
        inside = np.arange(positions.shape[1]) < lengths[:, None]
        taps[axis] = Taps(np.where(inside, positions, -1), inside / lengths[:, None])
    return taps


@_by_rank(lowers, "_adaptive_avg_pool{}d_backward")
def _adaptive_average_backward(rank: int, grad: Array, x: Array) -> Array:
    return resample_backward(widen(grad), adaptive_taps(x, grad.shape[-rank:]), x.shape)


@_by_rank(padding_rule, "_adaptive_avg_pool{}d_backward")
def _adaptive_average_backward_padding(
    rank: int, result: Operand, grad: Operand, x: Operand
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        if not op[x].padded_dims(range(-rank, 0)):
            return op.plain()
        pool = functools.partial(_padded_adaptive_means, op[x], op[grad].array.shape[-rank:])
        return input_gradient(pool, op[x].array.shape, widen(op[grad].array))

    pixels = range(-rank, 0)
    labels = x.labels(pixels, ORDERED)
    return PaddingRule({grad: grad.labels(pixels), x: labels}, [labels], lower=lower)


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max(x: Array, pooled: Sequence[int]) -> Pair:
    at = jnp.broadcast_to(_flat_positions(x.shape[-len(pooled) :]), x.shape)
    for axis, count in enumerate(pooled, x.ndim - len(pooled)):
        positions, _ = _adaptive_windows(x.shape[axis], count)
        gathered = tuple(jnp.take(each, positions, axis, mode="clip") for each in (x, at))
        x, at = lax.reduce(gathered, (lowest(x.dtype), _NO_INDEX), _better, (axis + 1,))
    return x, at


@_by_rank(lowers, "adaptive_max_pool{}d_backward")
def _adaptive_max_backward(rank: int, grad: Array, x: Array, indices: Array) -> Array:
    return _scatter_planes(widen(grad), indices, x.shape[-rank:], "add")


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(
    x: Array, at: Array, sizes: Sequence[int], stride: Any = (), padding: Any = ()
) -> Array:
    return _scatter_planes(x, checked_index(at, math.prod(sizes), RuntimeError), sizes, "set")


@_by_rank(padding_rule, "adaptive_max_pool{}d", "adaptive_max_pool{}d_backward", "max_unpool{}d")
def _batch_only_padding(rank: int, result: Operand, *arguments: Any) -> PaddingRule:
    """Only the dimensions ahead of the pixels may be padded."""
    planes = range(result.rank - rank)
    return PaddingRule(dict.fromkeys(leaves(arguments, Operand), planes), [planes])
