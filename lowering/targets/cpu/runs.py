"""Grouped convolutions, and those of few channels, by im2col and one batched matmul.

Within a group, each row of a window is one run of memory.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.windows import by_pieces, tap_offsets

#: The most elements of windows copied at once. Pieces save memory, but cost a copy of the result.
PIECE_SIZE = 1 << 24


def convolve(x: Array, weight: Array, window: Window) -> Array:
    outputs, inputs, *kernel = weight.shape
    groups, counts = window.groups, window.counts(x.shape[1:-1], kernel)
    by_tap = jnp.moveaxis(weight.reshape(groups, outputs // groups, inputs, -1), (3, 2), (1, 2))
    matrices = materialize(by_tap).reshape(groups, -1, outputs // groups)

    def of_images(images: Array) -> Array:
        products = materialize(einsum("gpi,gio->gpo", _windows(images, kernel, window), matrices))
        return materialize(products.swapaxes(0, 1))

    copied = math.prod((len(x), *counts, x.shape[-1], *kernel))
    return by_pieces(of_images, copied / PIECE_SIZE, x).reshape(len(x), *counts, outputs)


def _windows(x: Array, kernel: list[int], window: Window) -> Array:
    """im2col, as [group, row and pixel, tap and channel]."""
    groups, counts = window.groups, window.counts(x.shape[1:-1], kernel)
    by_group = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)
    padded = materialize(
        jnp.pad(by_group, [(0, 0), (0, 0), *((p, p) for p in window.padding), (0, 0)])
    )
    steps = [math.prod(padded.shape[axis + 1 :]) for axis in range(2, padded.ndim - 1)]
    adjacent = kernel[-1] if window.dilation[-1] == 1 else 1
    taps = tap_offsets([*kernel[:-1], kernel[-1] // adjacent], window.dilation) @ steps
    places = zip(jnp.indices(counts, np.int64, sparse=True), window.stride, steps, strict=True)
    corners = sum(place * (stride * step) for place, stride, step in places)
    starts = materialize(jnp.reshape(corners, (-1, 1)) + taps)[..., None]
    runs = lax.gather(
        padded.reshape(groups, len(x), -1),
        starts,
        lax.GatherDimensionNumbers((0, 1, 4), (), (2,)),
        (groups, len(x), adjacent * padded.shape[-1]),
        mode="promise_in_bounds",
    )
    return materialize(runs).reshape(groups, len(x) * math.prod(counts), -1)
