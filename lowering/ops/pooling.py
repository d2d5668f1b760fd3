"""Maximum and average pooling: fixed windows and adaptive ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import along, aten, checked_index, per_dim
from dynamo_xla.lowering.ops.taps import Taps, blended_backward
from dynamo_xla.lowering.promotion import cast, lowest, widen, widened
from dynamo_xla.lowering.registry import lowers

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


@context.building_block
def over_planes(x: Array, rank: int, pool: Callable[[Array, int], Any]) -> Any:
    """Call `pool(x, trailing)`. A target may move dimensions behind the `rank` pooled ones."""
    return pool(x, 0)


@context.building_block
def window_maximum(x: Array, windows: Windows) -> Array:
    return lax.reduce_window(x, lowest(x.dtype), lax.max, **windows.geometry())


def _better(a: Pair, b: Pair) -> Pair:
    """The first maximum wins; among NaNs, the last."""
    a_nan, b_nan = jnp.isnan(a[0]), jnp.isnan(b[0])
    ordered = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    keep = jnp.where(a_nan & b_nan, a[1] > b[1], a_nan | ordered)
    return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])


def _flat_positions(sizes: Sequence[int]) -> Array:
    return jnp.arange(math.prod(sizes)).reshape(sizes)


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
            located_maximum(x, windows)
            if context.result_is_used(1)
            else (window_maximum(x, windows), None)
        )

    return over_planes(x, rank, pool)


@context.building_block
def located_maximum(x: Array, windows: Windows) -> Pair:
    positions = jnp.broadcast_to(windows.spread(_flat_positions(windows.sizes)), x.shape)
    start = lowest(x.dtype), _NO_INDEX
    return lax.reduce_window((x, positions), start, _better, **windows.geometry())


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
    return back_to_maxima(widen(grad), indices, windows)


@context.building_block
def back_to_maxima(grad: Array, indices: Array, windows: Windows) -> Array:
    return _scatter_planes(grad, indices, windows.sizes, "add")


def _adaptive_max_backward(rank: int, grad: Array, x: Array, indices: Array) -> Array:
    return _scatter_planes(widen(grad), indices, x.shape[-rank:], "add")


def _scatter_planes(values: Array, at: Array, sizes: Sequence[int], method: str) -> Array:
    leading = values.shape[: -len(sizes)]
    planes = math.prod(leading)
    target = jnp.zeros((planes, math.prod(sizes)), values.dtype)
    slots = target.at[jnp.arange(planes)[:, None], at.reshape(planes, -1)]
    return getattr(slots, method)(values.reshape(planes, -1)).reshape(*leading, *sizes)


def _max_unpool(
    x: Array, at: Array, sizes: Sequence[int], stride: Any = (), padding: Any = ()
) -> Array:
    return _scatter_planes(x, checked_index(at, math.prod(sizes), RuntimeError), sizes, "set")


def _divisors(windows: Windows, count_include_pad: bool, divisor: int | None) -> np.ndarray:
    counts = np.ones((), np.int64)
    columns = windows.pooled, windows.sizes, windows.kernel, windows.stride, windows.padding
    for out, size, k, s, p in zip(*columns, strict=True):
        start, margin = np.arange(out) * s - p, p if count_include_pad else 0
        counts = counts[..., None] * (
            np.minimum(start + k, size + margin) - np.maximum(start, -margin)
        )
    return np.full_like(counts, divisor) if divisor else counts


@context.building_block
def window_total(x: Array, windows: Windows) -> Array:
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **windows.geometry())


def _average(x: Array, windows: Windows, count_include_pad: bool, divisor: int | None) -> Array:
    total = window_total(widen(x), windows)
    by = windows.spread(_divisors(windows, count_include_pad, divisor))
    return cast(lax.div(total, jnp.broadcast_to(by, total.shape).astype(total.dtype)), x.dtype)


def _avg_pool(
    rank: int,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    def pool(x: Array, trailing: int) -> Array:
        windows = Windows(x, trailing, context.result_shape()[-rank:], kernel, stride, padding, 1)
        return _average(x, windows, count_include_pad, divisor)

    return over_planes(x, rank, pool)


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
) -> Array:
    windows = Windows(x, 0, grad.shape[-rank:], kernel, stride, padding, 1)

    def shares(grad: Array, trailing: int) -> Array:
        by = _divisors(windows, count_include_pad, divisor)
        return widen(grad) / by.reshape(by.shape + (1,) * trailing).astype(widened(grad.dtype))

    taps = {}
    columns = windows.pooled, windows.sizes, windows.kernel, windows.stride, windows.padding
    for axis, (out, size, k, s, p) in enumerate(zip(*columns, strict=True), x.ndim - rank):
        positions = np.arange(out)[:, None] * s - p + np.arange(k)
        taps[axis] = Taps(np.where(positions < size, positions, -1))
    return blended_backward(over_planes(grad, rank, shares), taps, x.shape)


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's positions, padded to one length by repeating its last; and its length."""
    starts = np.arange(count) * size // count
    lengths = -(-np.arange(1, count + 1) * size // count) - starts
    return starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), lengths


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


def _adaptive_average_backward(rank: int, grad: Array, x: Array) -> Array:
    taps = {}
    for axis in range(x.ndim - rank, x.ndim):
        positions, lengths = _adaptive_windows(x.shape[axis], grad.shape[axis])
        inside = np.arange(positions.shape[1]) < lengths[:, None]
        taps[axis] = Taps(np.where(inside, positions, -1), inside / lengths[:, None])
    return blended_backward(widen(grad), taps, x.shape)


def _adaptive_max(x: Array, pooled: Sequence[int]) -> Pair:
    at = jnp.broadcast_to(_flat_positions(x.shape[-len(pooled) :]), x.shape)
    for axis, count in enumerate(pooled, x.ndim - len(pooled)):
        positions, _ = _adaptive_windows(x.shape[axis], count)
        gathered = tuple(jnp.take(each, positions, axis, mode="clip") for each in (x, at))
        x, at = lax.reduce(gathered, (lowest(x.dtype), _NO_INDEX), _better, (axis + 1,))
    return x, at


_BY_RANK: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d_backward": _adaptive_max_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_backward,
}
for _name, _rule in _BY_RANK.items():
    for _rank in (2, 3):
        lowers(getattr(aten, _name.format(_rank)))(functools.partial(_rule, _rank))
lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)(_adaptive_average)
lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)(_adaptive_max)
lowers(aten.max_unpool2d, aten.max_unpool3d)(_max_unpool)
