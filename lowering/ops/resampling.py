"""Interpolation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from torch.fx import Node

from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.taps import Taps, resample, resample_backward
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

Sizes = Sequence[int]
Scale = float | None
TapFinder = Callable[[int, int, bool, float | None, Any], Taps]


def cubic_weight(distance: Any, a: float = -0.75) -> Any:
    """Keys's kernel, for a distance from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return near * (distance <= 1) + far * (distance > 1)


def _step(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Any:
    """Input pixels per output pixel, rounded as eager rounds it."""
    if corners:
        return real(size - 1) / real(count - 1) if count > 1 else real(0)
    return real(1 / scale) if scale else real(size) / real(count)


def _nearest(offset: float) -> TapFinder:
    def taps(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
        step = _step(size, count, False, scale, np.float32)
        source = np.floor((np.arange(count, dtype=np.float32) + np.float32(offset)) * step)
        return Taps(np.minimum(source.astype(np.int64), size - 1)[:, None])

    return taps


def _centres(size: int, count: int, corners: bool, scale: float | None, real: Any) -> np.ndarray:
    step, index = _step(size, count, corners, scale, real), np.arange(count, dtype=real)
    # Rounded once, as by the fused multiply-add in eager's kernels.
    return step * index if corners else (np.float64(step) * (index + 0.5) - 0.5).astype(real)


def _linear(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
    if size == count:
        return Taps(np.arange(size)[:, None])
    centres = np.maximum(_centres(size, count, corners, scale, real), 0)
    left = np.minimum(centres.astype(np.int64), size - 1)
    fraction = np.clip(centres - left, 0, 1)
    positions = np.stack([left, np.minimum(left + 1, size - 1)], 1)
    return Taps(positions, np.stack([1 - fraction, fraction], 1))


def _cubic(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
    centres = _centres(size, count, corners, scale, real)[:, None]
    positions = np.floor(centres).astype(np.int64) + np.arange(-1, 3)
    return Taps(np.clip(positions, 0, size - 1), cubic_weight(np.abs(positions - centres)))


def _antialiased(radius: int, kernel: Callable[[np.ndarray], np.ndarray]) -> TapFinder:
    def taps(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
        step = float(_step(size, count, corners, scale, real))
        stretch = max(step, 1)
        centres = (step * (np.arange(count)[:, None] + 0.5)).astype(real).astype(np.float64)
        first = np.maximum((centres - radius * stretch + 0.5).astype(np.int64), 0)
        positions = first + np.arange(2 * int(np.ceil(radius * stretch)) + 1)
        distance = np.abs(positions - centres + 0.5) / stretch
        covered = positions < np.minimum((centres + radius * stretch + 0.5).astype(np.int64), size)
        weights = np.where(covered & (distance < radius), kernel(distance), 0)
        return Taps(np.where(covered, positions, -1), weights / weights.sum(1, keepdims=True))

    return taps


def _refuses_integers(node: Node) -> str | None:
    is_float = nodes.example(node).is_floating_point()
    return None if is_float else "eager interpolates integers in fixed point"


def _taps(
    find: TapFinder,
    sizes: Sizes,
    counts: Sizes,
    corners: bool,
    scales: Sequence[Scale],
    like: Array,
) -> dict[int, Taps]:
    real = np.float64 if like.dtype == np.float64 else np.float32
    return {
        axis: find(sizes[axis], count, corners, scales[axis - 2], real)
        for axis, count in enumerate(counts, 2)
    }


# An op has one scale for each of its spatial dimensions, from the outermost on.
def _register_nearest(name: str, find_taps: TapFinder) -> None:
    @lowers(getattr(aten, name).default)
    def nearest(
        x: Array, counts: Sizes, first: Scale = None, second: Scale = None, third: Scale = None
    ) -> Array:
        return resample(x, _taps(find_taps, x.shape, counts, False, (first, second, third), x))

    @lowers(getattr(aten, f"{name}_backward").default)
    def backward(
        grad: Array,
        counts: Sizes,
        sizes: Sizes,
        first: Scale = None,
        second: Scale = None,
        third: Scale = None,
    ) -> Array:
        taps = _taps(find_taps, sizes, counts, False, (first, second, third), grad)
        return resample_backward(widen(grad), taps, sizes)


def _register(name: str, find_taps: TapFinder) -> None:
    @lowers(getattr(aten, name).default, refuses=_refuses_integers)
    def blend(
        x: Array,
        counts: Sizes,
        corners: bool,
        first: Scale = None,
        second: Scale = None,
        third: Scale = None,
    ) -> Array:
        taps = _taps(find_taps, x.shape, counts, corners, (first, second, third), x)
        return resample(widen(x), taps)

    @lowers(getattr(aten, f"{name}_backward").default)
    def backward(
        grad: Array,
        counts: Sizes,
        sizes: Sizes,
        corners: bool,
        first: Scale = None,
        second: Scale = None,
        third: Scale = None,
    ) -> Array:
        taps = _taps(find_taps, sizes, counts, corners, (first, second, third), grad)
        return resample_backward(widen(grad), taps, sizes)


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_nearest(f"upsample_nearest{_rank}d", _nearest(0))
    _register_nearest(f"_upsample_nearest_exact{_rank}d", _nearest(0.5))
    _register(f"upsample_{_linear_name}{_rank}d", _linear)
_register("upsample_bicubic2d", _cubic)
_register("_upsample_bilinear2d_aa", _antialiased(1, lambda distance: 1 - distance))
_register("_upsample_bicubic2d_aa", _antialiased(2, lambda distance: cubic_weight(distance, -0.5)))
