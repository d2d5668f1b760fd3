"""Convolution by im2col in NCHW, as batched matmuls.

The copies then have long runs, and a weight or its gradient keeps torch's order.
"""

import math
from collections.abc import Sequence

from jax import Array

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.targets.cpu.layouts import materialize, transpose_copy
from dynamo_xla.lowering.targets.cpu.sums import summed
from dynamo_xla.lowering.targets.cpu.windows import Shifts, by_pieces, tap_offsets

#: The most elements of shifted copies made at once, where the batch can be split.
_PIECE_SIZE = 1 << 22
#: From so many pixels for each output on, it pays to leave the copies where they lie.
_MANY_PIXELS = 4


def convolve(x: Array, weight: Array, window: Window) -> Array:
    counts = window.counts(x.shape[1:-1], weight.shape[2:])
    matrices = weight.reshape(window.groups, len(weight) // window.groups, -1)
    y = einsum("goc,gcp->gop", matrices, _columns(x, weight.shape[2:], counts, window))
    return transpose_copy(y.reshape(len(weight), -1)).reshape(len(x), *counts, len(weight))


def weight_gradient(grad: Array, x: Array, shape: Sequence[int], window: Window) -> Array:
    def of_images(grad: Array, x: Array) -> Array:
        columns, outputs = (
            _columns(x, shape[2:], grad.shape[1:-1], window),
            shape[0] // window.groups,
        )
        if columns.shape[-1] < _MANY_PIXELS * outputs:
            return einsum(
                "gop,gcp->goc", _planes(grad).reshape(window.groups, outputs, -1), columns
            )
        # YNNPACK repacks its right operand, and reads the left one in place.
        by_group = materialize(grad.reshape(-1, window.groups, outputs).swapaxes(0, 1))
        return materialize(einsum("gcp,gpo->gco", columns, by_group)).mT

    copied = math.prod((*grad.shape[:-1], x.shape[-1], *shape[2:]))
    if math.prod(shape) * len(x) > _PIECE_SIZE:  # each piece would give a large gradient
        return of_images(grad, x).reshape(shape)
    return summed(by_pieces(of_images, copied / _PIECE_SIZE, grad, x), (0,)).reshape(shape)


def _planes(x: Array) -> Array:
    """Transpose an NHWC image to [channel, row, *pixel]."""
    return transpose_copy(x.reshape(-1, x.shape[-1])).reshape(x.shape[-1], *x.shape[:-1])


def _columns(x: Array, kernel: Sequence[int], counts: Sequence[int], window: Window) -> Array:
    """im2col, as [group, channel and tap, row and pixel]."""
    shifts = Shifts(_planes(x), 2, window.padding, window.stride)
    copies = shifts.at(tap_offsets(kernel, window.dilation), counts, 1)
    return materialize(copies).reshape(window.groups, -1, len(x) * math.prod(counts))
