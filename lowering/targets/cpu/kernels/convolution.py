"""Convolutions in one and two dimensions, plain and transposed, and their gradients."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels import convolution as dense
from dynamo_xla.kernels import depthwise, im2col, winograd
from dynamo_xla.kernels.epilogue import Output
from dynamo_xla.kernels.extents import Extent, leading
from dynamo_xla.kernels.filters import Weight
from dynamo_xla.kernels.matmul import Matrix, TrueSizes, matmul
from dynamo_xla.kernels.sliding import Axis, Sliding
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import convolution as portable
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.ops.pad import pad_widths
from dynamo_xla.lowering.targets.cpu.kernels import epilogues, planar
from dynamo_xla.lowering.targets.cpu.kernels.epilogues import Steps
from dynamo_xla.lowering.targets.cpu.kernels.target import (
    is_worth,
    kernel_block,
    kernel_rule,
    stored,
    takes,
    true_part,
    without_kernel,
)
from dynamo_xla.lowering.targets.cpu.layout import from_channels_last, moved, to_channels_last

#: A transposed convolution is a launch for each phase of its stride, with outputs along the lanes.
_MAX_PHASES, _MIN_OUTPUTS = 16, 4
#: XLA's own convolution is about so many times slower with groups.
_GROUPED_COST = 20
_BORDERED = "bordered"
_CONVOLUTIONS = nodes.aten.convolution.default, nodes.aten.convolution_backward.default


@kernel_rule(aten.constant_pad_nd.default)
def constant_pad(x: Array, pad: Sequence[Any], value: Any = 0) -> Array:
    """Note a border of zeros, which a convolution can read without its being made."""
    result = without_kernel(x, pad, value)
    is_border = all(type(n) is int and n >= 0 for n in pad) and len(pad) <= 2 * (x.ndim - 2)
    if is_border and type(value) in (int, float) and value == 0 and x.size:
        context.note(result, _BORDERED, (x, [before for before, _ in pad_widths(pad, x.ndim)[2:]]))
    return result


def _true_images(x: Array) -> Extent | None:
    """Of a batch that has one image for each row of the op's first argument, or several."""
    node = context.current().node
    if node.target not in _CONVOLUTIONS or not (true := leading(true_part(0, 0))):
        return None
    return Extent(true.size * (len(x) // len(context.current().values[nodes.source_of(node)])))


def _as_images(x: Array) -> Array:
    return x[:, None] if x.ndim == 3 else x


def _sliding(x: Array, weight: Array, window: Window, counts: Sequence[int]) -> Sliding:
    """One dimension counts as two, the first of size 1."""
    columns = x.shape[1:-1], weight.shape[2:], window.stride, window.padding, window.dilation
    *_, down, across = Axis(1, 1, 1, 0, 1, 1), *map(Axis, *columns, counts)
    return Sliding(down, across, window.groups, _true_images(x))


def _is_pointwise(sliding: Sliding) -> bool:
    return sliding.groups == 1 and all(
        axis == Axis(axis.size, 1, 1, 0, axis.dilation, axis.size) for axis in sliding[:2]
    )


def _is_worth(x: Array, weight: Array, window: Window, counts: Sequence[int]) -> bool:
    pixels = len(x) * math.prod(x.shape[1:-1] if window.transposed else counts)
    factor = _GROUPED_COST if window.groups > 1 else 1
    return x.ndim <= 4 and min(counts) > 0 and is_worth(factor * pixels * weight.size)


def _suits(x: Array, weight: Array, window: Window, counts: Sequence[int]) -> bool:
    if not (takes(x, weight) and _is_worth(x, weight, window, counts)):
        return False
    is_wide = weight.shape[1] >= _MIN_OUTPUTS or len(weight) == weight.shape[1] * window.groups
    return not window.transposed or (is_wide and math.prod(window.stride) <= _MAX_PHASES)


def _launch(x: Array, weight: Weight, sliding: Sliding, out: Output) -> Array:
    if weight.stored_taps == 9 and winograd.pays(x, weight.stored, out.stride, sliding):
        return winograd.convolve(x, weight, sliding, out)
    is_depthwise = depthwise.suits(x.shape[-1], out.stride, sliding)
    return (depthwise if is_depthwise else dense).convolve(x, weight, sliding, out)


def _phases(axis: Axis) -> Iterator[tuple[slice, list[int], Axis]]:
    """A transposed convolution as plain ones: the results of each, its taps, and its window."""
    for phase in range(min(axis.stride, axis.positions)):
        reach = {t: phase + axis.padding - t * axis.dilation for t in reversed(range(axis.taps))}
        taps = [tap for tap, distance in reach.items() if distance % axis.stride == 0]
        padding = -reach[taps[0]] // axis.stride if taps else 0
        dilation = axis.dilation // math.gcd(axis.dilation, axis.stride)
        count = len(range(phase, axis.positions, axis.stride))
        yield (
            slice(phase, None, axis.stride),
            taps,
            Axis(axis.size, len(taps), 1, padding, dilation, count),
        )


def _launch_transposed(x: Array, weight: Array, sliding: Sliding, out: Output) -> Array:
    shape = out.data.shape[:-1]
    pixels = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for vertical, horizontal in itertools.product(*map(_phases, sliding[:2])):
        (rows, down_taps, down), (columns, across_taps, across) = vertical, horizontal
        taps = [v * sliding.across.taps + h for v in down_taps for h in across_taps]
        if not taps:  # a window with no rows gives zeros
            down, across = down._replace(taps=0), across._replace(taps=1)
        places = pixels[:, rows, columns]
        own = out if places.size == pixels.size else out._replace(places=places.ravel())
        y = _launch(x, Weight(weight, True, taps), sliding._replace(down=down, across=across), own)
        out = out.over(y)
    return y


def _kernel_for(
    x: Array, weight: Array, window: Window, counts: Sequence[int], dtype: Any
) -> Callable[[Steps], Array]:
    """`counts` is the size of the result. Windows that reach past the image read zeros."""
    outputs = weight.shape[1] * window.groups if window.transposed else len(weight)
    if x.shape[-1] == window.groups > 1 and outputs > window.groups and not window.transposed:
        x = jnp.repeat(x, outputs // window.groups, -1)  # depthwise, with several filters each
        window = dataclasses.replace(window, groups=outputs)
    sliding, x = _sliding(x, weight, window, counts), _as_images(x)
    if _is_pointwise(sliding):
        filters = Matrix(weight.reshape(weight.shape[:2]), is_transposed=not window.transposed)
        pixels, true = (
            Matrix(x.reshape(-1, x.shape[-1])),
            TrueSizes(rows=sliding.true_pixels(sliding.positions)),
        )
        return functools.partial(matmul, pixels, filters, dtype, true=true)
    rows = math.prod(x.shape[:-1]) if window.transposed else len(x) * sliding.positions
    if im2col.pays(rows, weight, sliding) and not winograd.pays(x, weight, outputs, sliding):
        explicit = im2col.convolve_transposed if window.transposed else im2col.convolve
        return functools.partial(explicit, x, weight, sliding, dtype)
    shape = len(x), sliding.down.positions, sliding.across.positions, outputs
    run: Any = _launch_transposed if window.transposed else _launch
    given = weight if window.transposed else Weight(weight)
    return lambda steps: run(x, given, sliding, Output.of(shape, dtype, steps))


@kernel_rule(aten.convolution.default)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array | None:
    window = Window.of(weight, stride, padding, dilation, transposed, output_padding, groups)
    batch, outputs, *counts = context.result_shape()
    if not (takes(bias) and _suits(to_channels_last(x), weight, window, counts)):
        return None
    if not transposed and (bordered := context.noted(x, _BORDERED)):
        x, befores = bordered
        window = dataclasses.replace(window, padding=(*map(operator.add, window.padding, befores),))
    if not transposed and planar.is_planar(x, 0):
        sliding = _sliding(moved(x), weight, window, counts)
        if (y := planar.convolve(x, weight, bias, sliding)) is not None:
            return y
    run = _kernel_for(to_channels_last(x), weight, window, counts, context.result_dtype())
    steps = epilogues.bias_steps(bias)
    return from_channels_last(epilogues.launched(run, steps, (batch, *counts, outputs)))


@kernel_rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Any, *settings: Any
) -> list[Any] | None:
    """Only for planar images. Others reach kernels through the portable rule's building blocks."""
    window, counts = Window.of(weight, *settings[:-1]), grad.shape[2:]
    is_planar = planar.is_planar(grad, 0) and planar.is_planar(x, 1) and not window.transposed
    if not (is_planar and _suits(moved(x), weight, window, counts)):
        return None
    return planar.gradients(
        grad, x, weight, _sliding(moved(x), weight, window, counts), settings[-1]
    )


@kernel_block(portable.convolve)
def convolve(x: Array, weight: Array, window: Window) -> Array | None:
    counts = window.counts(x.shape[1:-1], weight.shape[2:])
    if not _suits(x, weight, window, counts):
        return None
    y = _kernel_for(stored(x), stored(weight), window, counts, x.dtype)(())
    return y.reshape(len(x), *counts, -1)


@kernel_block(portable.weight_gradient)
def weight_gradient(grad: Array, x: Array, weight: Array, window: Window) -> Array | None:
    if not (takes(grad, x) and _is_worth(x, weight, window, grad.shape[1:-1])):
        return None
    grad, x = map(stored, (x, grad) if window.transposed else (grad, x))
    sliding, outputs = _sliding(x, weight, window, grad.shape[1:-1]), grad.shape[-1]
    if _is_pointwise(sliding):
        by_pixel, pixels = Matrix(grad.reshape(-1, outputs), True), x.reshape(-1, x.shape[-1])
        true = TrueSizes(depth=sliding.true_pixels(sliding.positions))
        return matmul(by_pixel, Matrix(pixels), np.float32, true=true).reshape(weight.shape)
    kernel: Any = depthwise if depthwise.suits(x.shape[-1], outputs, sliding) else dense
    kernel = im2col if im2col.pays(len(x) * sliding.positions, weight, sliding) else kernel
    kernel = winograd if winograd.pays(x, grad, outputs, sliding, for_gradient=True) else kernel
    return kernel.weight_gradient(_as_images(grad), _as_images(x), sliding).reshape(weight.shape)
