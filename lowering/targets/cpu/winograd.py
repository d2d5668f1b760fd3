"""Winograd's F(2x2, 3x3): a 3x3 convolution with 16 multiplications per tile instead of 36."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

Matrix = Sequence[Sequence[float]]
Grid = Sequence[Sequence[Array]]

_IMAGE: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_KERNEL: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_RESULT: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))

# Below these, transforming the image or the weight costs more than the products save.
_MIN_CHANNELS, _MIN_PIXELS, _MIN_WORK = 128, 384, 1 << 25
#: The most results made at once. Their products take four times as much, and should stay in cache.
_PIECE_SIZE = 1 << 20


def pays(pixels: Any, weight_shape: Sequence[int]) -> bool:
    """Whether Winograd is faster for a convolution with one group and no stride or dilation."""
    outputs, inputs, *kernel = weight_shape
    return (
        kernel == [3, 3]
        and all(isinstance(size, int) for size in (pixels, inputs, outputs))
        and min(inputs, outputs) >= _MIN_CHANNELS
        and pixels >= _MIN_PIXELS
        and pixels * inputs * outputs >= _MIN_WORK
    )


def convolve(x: Array, weight: Array, padding: Sequence[int], direct: Callable[[], Array]) -> Array:
    """Convolve in NHWC.

    The transforms turn infinities into NaN, so `direct` redoes such results.
    """
    y = _in_pieces(x, weight, padding)
    # Unlike a branch, a loop leaves a good result where it is.
    state = ~jnp.isfinite(y.sum()), y
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.array(False), direct()), state)[1]


def _in_pieces(x: Array, weight: Array, padding: Sequence[int]) -> Array:
    height, width = (size + 2 * pad - 2 for size, pad in zip(x.shape[1:], padding, strict=False))
    margins = [(pad, pad + size % 2) for pad, size in zip(padding, (height, width), strict=True)]
    padded = jnp.pad(x, [(0, 0), *margins, (0, 0)])
    taps = lax.optimization_barrier(weight.transpose(2, 3, 0, 1))
    kernel = _transform(_KERNEL, [[*row] for row in taps])
    # A piece is some whole images, or a band of one. The last may overlap the one before.
    down, across = -(-height // 2), -(-width // 2)
    room = max(_PIECE_SIZE // (4 * across * max(weight.shape[:2])), 1)
    groups, bands = -(-len(x) // max(room // down, 1)), -(-down // room)
    images, rows = -(-len(x) // groups), 2 * -(-down // bands)

    def fill(index: Array, y: Array) -> Array:
        corner = index // bands * images, index % bands * rows, 0, 0
        piece = lax.dynamic_slice(padded, corner, (images, rows + 2, *padded.shape[2:]))
        return lax.dynamic_update_slice(y, _by_tiles(piece, kernel), corner)

    if groups * bands == 1:
        return _by_tiles(padded, kernel)[:, :height, :width]
    blank = jnp.zeros((len(x), down * 2, across * 2, len(weight)), x.dtype)
    return lax.fori_loop(0, groups * bands, fill, blank)[:, :height, :width]


def _by_tiles(padded: Array, kernel: Grid) -> Array:
    rows, channels = len(padded), padded.shape[-1]
    down, across = (size // 2 - 1 for size in padded.shape[1:3])
    pairs = lax.optimization_barrier(padded).reshape(rows, down + 1, 2, across + 1, 2, channels)
    tiles = [
        [pairs[:, i // 2 : i // 2 + down, i % 2, j // 2 : j // 2 + across, j % 2] for j in range(4)]
        for i in range(4)
    ]
    matmuls = [
        [v.reshape(-1, channels) @ u.T for v, u in zip(*pair, strict=True)]
        for pair in zip(_transform(_IMAGE, tiles), kernel, strict=True)
    ]
    corners = [
        jnp.concatenate(row, -1).reshape(rows, down, across * 2, -1)
        for row in _transform(_RESULT, matmuls)
    ]
    return jnp.concatenate(corners, 2).reshape(rows, down * 2, across * 2, -1)


def _transform(matrix: Matrix, grid: Grid) -> Grid:
    """`matrix @ grid @ matrix.T`, where the grid's entries are arrays."""
    for _ in range(2):
        grid = [[_weighted_sum(factors, row) for row in grid] for factors in matrix]
    return grid


def _weighted_sum(factors: Sequence[float], terms: Sequence[Array]) -> Array:
    pairs = itertools.compress(zip(factors, terms, strict=True), factors)
    return functools.reduce(jnp.add, (x if factor == 1 else x * factor for factor, x in pairs))
