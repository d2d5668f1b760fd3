"""Convolutions in groups of few channels, as one batched product over shifted copies."""

import math

import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.targets.cpu.layouts import stored
from dynamo_xla.lowering.targets.cpu.overlaps import total
from dynamo_xla.lowering.targets.cpu.windows import Shifts, tap_offsets


def convolve(x: Array, weight: Array, window: Window) -> Array:
    """If it has no stride, the first axis's taps shift the product, which takes fewer copies."""
    outputs, inputs, *kernel = weight.shape
    groups, counts = window.groups, window.counts(x.shape[1:-1], kernel)
    later = kernel[0] if window.stride[0] == 1 and len(kernel) > 1 else 1
    earlier, step = [kernel[0] // later, *kernel[1:]], window.dilation[0]
    reach = [counts[0] + (later - 1) * step, *counts[1:]]
    by_group = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, inputs), -2, 0)
    shifts = Shifts(by_group, 2, window.padding, window.stride)
    columns = stored(shifts.at(tap_offsets(earlier, window.dilation), reach, x.ndim))
    matrices = stored(
        weight.reshape(groups, -1, inputs, later, math.prod(earlier)).transpose(0, 4, 2, 3, 1)
    )
    inner = inputs * math.prod(earlier)
    products = einsum(
        "gpi,gio->gpo", columns.reshape(groups, -1, inner), matrices.reshape(groups, inner, -1)
    )
    rows = stored(products).reshape(groups, len(x), *reach, later, -1)
    y = total(rows[:, :, tap * step : tap * step + counts[0], ..., tap, :] for tap in range(later))
    return stored(jnp.moveaxis(y, 0, -2)).reshape(len(x), *counts, outputs)
