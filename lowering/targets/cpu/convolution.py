"""Convolutions that no kernel takes whole: volumes, and transposed ones with a stride."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import convolution
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.matmul import einsum, operand
from dynamo_xla.lowering.targets.cpu.casts import narrowest
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import Overlaps, taken, total


def _is_static(*arrays: Array) -> bool:
    return all(isinstance(x.size, int) and x.size for x in arrays)


@CPU.replaces(convolution.convolve)
def convolve(x: Array, weight: Array, window: Window) -> Array:
    kernel = weight.shape[2:]
    if window.transposed and _is_static(x, weight):
        padding = tuple(s - p for s, p in zip(window.spans(kernel), window.padding, strict=True))
        if set(window.stride) == {1} and not any(window.output_padding) and min(padding) >= 0:
            direct = dataclasses.replace(window, transposed=False, padding=padding)
            filters = convolution.reversed_kernel(narrowest(weight), window.groups)
            return convolution.convolve(x, operand(filters), direct)
        steps, counts = (window.stride, window.padding, window.dilation), x.shape[1:-1]
        overlaps = Overlaps(window.counts(counts, kernel), counts, kernel, *steps)
        if overlaps.are_few:
            return _transposed(x, weight, window.groups, overlaps)
    elif len(kernel) == 3 and _is_static(x, weight) and not context.current().partitioned:
        y = total(
            convolution.convolve(images, operand(narrowest(weight)[:, :, tap]), _flat(window))
            for tap, images in enumerate(_planes(x, kernel, window))
        )
        return y.reshape(len(x), -1, *y.shape[1:])
    return context.portable_form(convolution.convolve)(x, weight, window)


@CPU.replaces(convolution.weight_gradient)
def weight_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array:
    if x.ndim < 5 or not _is_static(grad, x) or context.current().partitioned:
        return context.portable_form(convolution.weight_gradient)(grad, x, weight, window)
    read, grad = (grad, x) if window.transposed else (x, grad)
    planes, grad = _planes(read, weight.shape[2:], window, grad.shape[1]), lax.collapse(grad, 0, 2)
    pairs = ((images, grad) if window.transposed else (grad, images) for images in planes)
    flat = weight[:, :, 0], _flat(window)
    return jnp.stack([convolution.weight_gradient(*pair, *flat) for pair in pairs], 2)


def _planes(x: Array, kernel: Sequence[int], window: Window, count: int = 0) -> Iterator[Array]:
    """For each tap along a volume's first axis, the planes that it reads, as a batch of images.

    XLA:CPU's own convolution of three axes is four times slower than that of two.
    """
    stride, pad, dilation = window.stride[0], window.padding[0], window.dilation[0]
    count = count or window.counts(x.shape[1:-1], kernel)[0]
    x = jnp.pad(narrowest(x), [(0, 0), (pad, pad), (0, 0), (0, 0), (0, 0)])
    for tap in range(kernel[0]):
        yield operand(materialize(lax.collapse(x[:, tap * dilation :: stride][:, :count], 0, 2)))


def _flat(window: Window) -> Window:
    by_axis = "stride", "padding", "dilation", "output_padding"
    return dataclasses.replace(window, **{name: getattr(window, name)[1:] for name in by_axis})


def _transposed(x: Array, weight: Array, groups: int, overlaps: Overlaps) -> Array:
    """Each input pixel times the whole kernel, and then the sum of what lands on each output.

    XLA's own form multiplies the zeros between the inputs.
    """
    inputs, outputs, *kernel = weight.shape
    rows, pixels, taps = x.shape[0], math.prod(x.shape[1:-1]), math.prod(kernel)
    if inputs == groups and outputs == 1:
        return _transposed_depthwise(materialize(x).reshape(rows, pixels, inputs), weight, overlaps)
    by_tap = materialize(weight.reshape(groups, -1, outputs, taps).swapaxes(2, 3))
    by_group = materialize(x.reshape(rows * pixels, groups, -1).swapaxes(0, 1))
    products = einsum("gpi,gio->gpo", by_group, by_tap.reshape(groups, -1, taps * outputs))
    products = materialize(products).reshape(groups, rows, pixels * taps, outputs)
    y = total(
        jnp.where(exists[..., None], taken(products, at * taps + tap, 2), 0)
        for exists, at, tap in overlaps.terms()
    )
    return materialize(jnp.moveaxis(y, 0, -2)).reshape(rows, *overlaps.sizes, groups * outputs)


def _transposed_depthwise(x: Array, weight: Array, overlaps: Overlaps) -> Array:
    by_tap = materialize(weight.reshape(len(weight), -1).T)
    terms = (
        jnp.where(exists[..., None], taken(x, at, 1) * taken(by_tap, tap, 0), 0)
        for exists, at, tap in overlaps.terms()
    )
    return materialize(total(terms))
