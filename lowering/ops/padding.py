"""Padding, and cutting images into columns and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten, per_dim
from dynamo_xla.lowering.ops.taps import Taps, blended, blended_backward
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

Positions = Callable[[np.ndarray, int], np.ndarray]


def _widths(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """torch lists the last dimension first."""
    given = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank - len(given)) + given[::-1]


@context.building_block
def padded(x: Array, value: Array, widths: Sequence[tuple[int, int]]) -> Array:
    return lax.pad(x, value, [(*width, 0) for width in widths])


@lowers(aten.constant_pad_nd, runtime=("value",))
def constant_pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    return padded(x, cast(value, x.dtype), _widths(pad, x.ndim))


def _register_edge_pad(name: str, source_of: Positions) -> None:
    def taps(x: Array, pad: Sequence[int]) -> dict[int, Taps]:
        return {
            axis: Taps(source_of(np.arange(-before, x.shape[axis] + after), x.shape[axis])[:, None])
            for axis, (before, after) in enumerate(_widths(pad, x.ndim))
            if before or after
        }

    def forward(x: Array, pad: Sequence[int]) -> Array:
        return blended(x, taps(x, pad))

    def backward(grad: Array, x: Array, pad: Sequence[int]) -> Array:
        return blended_backward(widen(grad), taps(x, pad), x.shape)

    lowers(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)))(forward)
    lowers(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)))(backward)


_register_edge_pad("reflection_pad", lambda at, size: size - 1 - abs(size - 1 - abs(at)))
_register_edge_pad("replication_pad", lambda at, size: np.clip(at, 0, size - 1))


def _patch_positions(image: Sequence[int], *window: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns in the padded image, as [kernel row, kernel column, row, column]."""
    rows, columns = (
        dilation * np.arange(kernel)[:, None]
        + np.arange(0, size + 2 * pad - dilation * (kernel - 1), stride)
        for size, kernel, dilation, pad, stride in zip(
            image, *(per_dim(each, 2) for each in window), strict=True
        )
    )
    return rows[:, None, :, None], columns[None, :, None, :]


@lowers(aten.im2col)
def im2col(x: Array, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    rows, columns = _patch_positions(x.shape[-2:], kernel, dilation, padding, stride)
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(p, p) for p in per_dim(padding, 2)])
    patches = padded[..., rows, columns]
    return patches.reshape(*x.shape[:-3], -1, math.prod(patches.shape[-2:]))


@lowers(aten.col2im)
def col2im(x: Array, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    rows, columns = _patch_positions(size, kernel, dilation, padding, stride)
    patches = widen(x).reshape(*x.shape[:-2], -1, *np.broadcast_shapes(rows.shape, columns.shape))
    top, left = per_dim(padding, 2)
    padded = jnp.zeros((*patches.shape[:-4], size[0] + 2 * top, size[1] + 2 * left), patches.dtype)
    return padded.at[..., rows, columns].add(patches)[
        ..., top : top + size[0], left : left + size[1]
    ]
