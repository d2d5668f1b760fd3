"""Convolutions, pools and other ops on neighbouring pixels: junk becomes the image's border."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import across, along, aten, input_gradient, per_dim
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.padded import sizes
from dynamo_xla.lowering.padded.arrays import Padded, taken
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    leaves,
    traced,
    treats,
)
from dynamo_xla.lowering.promotion import cast, lowest, widen

Linear = Callable[[Array], Array]


def _image_labels(x: Operand) -> list[Any]:
    return ["batch", EXACT, *[ORDERED] * (x.rank - 2)]


@treats(aten.convolution)
def convolution(result: Operand, x: Operand, weight: Operand, *options: Any) -> Treatment:
    _, _, padding, _, transposed, *_ = options
    sizes_are_one = all(type(size) is int and size == 1 for size in weight.example.shape[2:])
    is_apart = sizes_are_one and not transposed and not any(padding)
    labels = _image_labels(x)
    return Treatment({x: labels}, [labels], mixed=[] if is_apart else [ORDERED])


@treats(aten.convolution_backward)
def convolution_backward(
    result: Operand, grad: Operand, x: Operand, weight: Operand, bias_sizes: Any, *options: Any
) -> Treatment:
    labels = _image_labels(x)
    window = Window.of(weight.example, *(traced(each) for each in options[:-1]))
    pixels = zip(
        window.counts(x.example.shape[2:], weight.example.shape[2:]),
        grad.example.shape[2:],
        strict=True,
    )
    return Treatment(
        {grad: labels, x: labels}, [labels, []], mixed=["batch", ORDERED], equal=[*pixels]
    )


def _pixels(x: Padded, rank: int) -> tuple[list[Any], list[Any]]:
    """The true sizes of the last dimensions, and their extents."""
    shape = [x.size(dim) for dim in range(-rank, 0)]
    return [size.true for size in shape], [size.extent for size in shape]


def _max_pool(rank: int, result: Operand, x: Operand, *_: Any) -> Treatment:
    def lower(op: Lowering) -> Any:
        values, slots = op.plain()
        if slots is None or not op[x].padded_dims(range(1 - rank, 0)):
            return values, slots
        trues, extents = _pixels(op[x], rank)
        return values, across(lambda at: sizes.renumbered(at, extents, trues), [slots])

    labels = x.labels(range(-rank, 0), ORDERED)
    return Treatment({x: labels}, [labels], mixed=[ORDERED], neutral=lowest, lower=lower)


def _max_pool_backward(
    rank: int, result: Operand, grad: Operand, x: Operand, *rest: Any
) -> Treatment:
    indices = rest[-1]

    def lower(op: Lowering) -> Any:
        op[grad], op[indices] = (op[each].masked(range(-rank, 0), 0) for each in (grad, indices))
        if op[x].padded_dims(range(1 - rank, 0)):
            trues, extents = _pixels(op[x], rank)
            op[indices] = across(
                lambda at: sizes.renumbered(at, trues, extents), [op[indices].array]
            )
        return op.plain()

    labels = x.labels(range(-rank, 0), ORDERED)
    return Treatment(dict.fromkeys([grad, x, indices], labels), [labels], lower=lower)


def _divided_by_windows(op: Lowering, totals: Array, x: Padded, rank: int, options: Any) -> Array:
    kernel, stride, padding, _, count_include_pad, divisor = options
    counts: Any = 1
    geometry = (
        per_dim([*map(op.true, each)], rank) for each in (kernel, stride or kernel, padding)
    )
    for dim, k, s, p in zip(range(-rank, 0), *geometry, strict=True):
        start, margin = jnp.arange(totals.shape[dim]) * s - p, p if count_include_pad else 0
        covered = jnp.minimum(start + k, x.size(dim).true + margin) - jnp.maximum(start, -margin)
        counts *= along(jnp.maximum(covered, 1), dim, totals.ndim)
    by = cast(op.true(divisor) or counts, totals.dtype)
    return across(lambda a, b: lax.div(a, jnp.broadcast_to(b, a.shape)), [totals, by])


def _avg_pool(rank: int, result: Operand, x: Operand, *options: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        if not op[x].padded_dims(range(-rank, 0)):
            return op.plain()
        op[x] = across(widen, [op[x].array])
        return _divided_by_windows(op, op.plain(divisor_override=1), op[x], rank, options)

    labels = x.labels(range(-rank, 0), ORDERED)
    return Treatment({x: labels}, [labels], mixed=[ORDERED], lower=lower)


def _avg_pool_backward(
    rank: int, result: Operand, grad: Operand, x: Operand, *options: Any
) -> Treatment:
    def lower(op: Lowering) -> Array:
        op[grad] = _divided_by_windows(op, across(widen, [op[grad].array]), op[x], rank, options)
        return op.plain(divisor_override=1)

    labels = x.labels(range(-rank, 0), ORDERED)
    return Treatment({grad: labels, x: labels}, [labels], mixed=[ORDERED], lower=lower)


def _adaptive_means(like: Padded, counts: Sequence[int], x: Array) -> Array:
    for dim, count in enumerate(counts, x.ndim - len(counts)):
        size = like.size(dim)
        starts = jnp.arange(count) * size.true // count
        lengths = -(-jnp.arange(1, count + 1) * size.true // count) - starts
        taps = jnp.arange(min(-(-size.extent // count) + 1, size.extent))
        inside = jnp.expand_dims(taps < lengths[:, None], range(2, x.ndim - dim + 1))
        totals = jnp.where(inside, taken(x, dim, starts[:, None] + taps), 0).sum(dim + 1)
        x = totals / along(lengths, dim, x.ndim).astype(x.dtype)
    return x


def _adaptive_average(rank: int, result: Operand, x: Operand, *_: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        if not op[x].padded_dims(range(-rank, 0)):
            return op.plain()
        return _adaptive_means(op[x], context.result_shape()[-rank:], widen(op[x].array))

    pixels = range(-rank, 0)
    return Treatment({x: x.labels(pixels, ORDERED)}, [x.labels(pixels)], lower=lower)


def _adaptive_average_backward(rank: int, result: Operand, grad: Operand, x: Operand) -> Treatment:
    def lower(op: Lowering) -> Array:
        if not op[x].padded_dims(range(-rank, 0)):
            return op.plain()
        pool = functools.partial(_adaptive_means, op[x], op[grad].array.shape[-rank:])
        return input_gradient(pool, op[x].array.shape, widen(op[grad].array))

    pixels = range(-rank, 0)
    labels = x.labels(pixels, ORDERED)
    return Treatment({grad: grad.labels(pixels), x: labels}, [labels], lower=lower)


def _by_planes(rank: int, result: Operand, *arguments: Any) -> Treatment:
    """Only the dimensions ahead of the pixels may be padded."""
    planes = range(result.rank - rank)
    return Treatment(dict.fromkeys(leaves(arguments, Operand), planes), [planes])


_BY_RANK: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_average,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_backward,
    "adaptive_max_pool{}d": _by_planes,
    "adaptive_max_pool{}d_backward": _by_planes,
    "max_unpool{}d": _by_planes,
}
for _name, _treat in _BY_RANK.items():
    for _rank in (2, 3):
        treats(getattr(aten, _name.format(_rank)))(functools.partial(_treat, _rank))


def _register_edge_pad(name: str, source_of: Callable[[Array, Any], Array]) -> None:
    def padding(op: Lowering, x: Operand, pad: Sequence[Any], shape: Sequence[int]) -> Linear:
        def run(array: Array) -> Array:
            for dim, before in zip(reversed(range(x.rank)), pad[::2], strict=False):
                at = jnp.arange(shape[dim]) - op.true(before)
                array = taken(array, dim, source_of(at, op[x].size(dim).true))
            return array

        return run

    @treats(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)))
    def forward(result: Operand, x: Operand, pad: Sequence[Any]) -> Treatment:
        def lower(op: Lowering) -> Array:
            return padding(op, x, pad, context.result_shape())(op[x].array)

        labels = x.labels(range(-len(pad) // 2, 0), ORDERED)
        return Treatment({x: labels}, [labels], shapes=pad, lower=lower)

    @treats(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)))
    def backward(result: Operand, grad: Operand, x: Operand, pad: Sequence[Any]) -> Treatment:
        def lower(op: Lowering) -> Array:
            wide = widen(op[grad].array)
            return input_gradient(padding(op, x, pad, wide.shape), op[x].array.shape, wide)

        labels = x.labels(range(-len(pad) // 2, 0), ORDERED)
        operands = {grad: labels, x: labels}
        return Treatment(operands, [labels], mixed=[ORDERED], shapes=pad, lower=lower)


_register_edge_pad("reflection_pad", lambda at, size: size - 1 - abs(size - 1 - abs(at)))
_register_edge_pad("replication_pad", lambda at, size: jnp.clip(at, 0, size - 1))


@treats(aten.im2col, aten.col2im)
def columns(result: Operand, x: Operand, *_: Any) -> Treatment:
    batch = range(max(result.rank, x.rank) - 3)
    return Treatment({x: batch}, [batch])


@treats(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(result: Operand, x: Operand, grid: Operand, *_: Any) -> Treatment:
    return Treatment({x: [0, 1], grid: [0, *range(2, x.rank)]}, [range(x.rank)])


@treats(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    result: Operand, grad: Operand, x: Operand, grid: Operand, *_: Any
) -> Treatment:
    points = [0, *range(2, x.rank)]
    operands = {grad: range(x.rank), x: [0, 1], grid: points}
    return Treatment(operands, [[0, 1], points], mixed=range(1, x.rank))
