"""Transposed convolutions with a stride. XLA's own multiplies the zeros between the inputs."""

import math

import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.overlaps import Overlaps, taken, total


def overlaps_of(x: Array, weight: Array, window: Window) -> Overlaps:
    counts, kernel = x.shape[1:-1], weight.shape[2:]
    sizes = window.counts(counts, kernel)
    return Overlaps(sizes, counts, kernel, window.stride, window.padding, window.dilation)


def convolve(x: Array, weight: Array, groups: int, overlaps: Overlaps) -> Array:
    """Each input pixel times the whole kernel, and then the sum of what lands on each output."""
    inputs, outputs, *kernel = weight.shape
    rows, pixels, taps = x.shape[0], math.prod(x.shape[1:-1]), math.prod(kernel)
    if inputs == groups and outputs == 1:
        return _depthwise(materialize(x).reshape(rows, pixels, inputs), weight, overlaps)
    by_tap = materialize(weight.reshape(groups, -1, outputs, taps).swapaxes(2, 3))
    by_group = materialize(x.reshape(rows * pixels, groups, -1).swapaxes(0, 1))
    products = einsum("gpi,gio->gpo", by_group, by_tap.reshape(groups, -1, taps * outputs))
    products = materialize(products).reshape(groups, rows, pixels * taps, outputs)
    y = total(
        jnp.where(exists[..., None], taken(products, at * taps + tap, 2), 0)
        for exists, at, tap in overlaps.terms()
    )
    return materialize(jnp.moveaxis(y, 0, -2)).reshape(rows, *overlaps.sizes, groups * outputs)


def _depthwise(x: Array, weight: Array, overlaps: Overlaps) -> Array:
    by_tap = materialize(weight.reshape(len(weight), -1).T)
    terms = (
        jnp.where(exists[..., None], taken(x, at, 1) * taken(by_tap, tap, 0), 0)
        for exists, at, tap in overlaps.terms()
    )
    return materialize(total(terms))
