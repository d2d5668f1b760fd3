"""Constant, reflection and replication padding; im2col and col2im."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    across,
    aten,
    input_gradient,
    per_dim,
)
from dynamo_xla.lowering.ops.slicing import spread_part
from dynamo_xla.lowering.ops.taps import Taps, resample, resample_backward
from dynamo_xla.lowering.padding.arrays import Padded, taken
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.registry import lowers

#: From positions in the padded image and the image's size, to the positions that they copy.
Positions = Callable[[Any, Any], Any]
_MAX_SHIFTED_COPIES = 49


def pad_widths(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """The (before, after) widths of each axis, from torch's list, which has the last dimension
    first.
    """
    given = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank - len(given)) + given[::-1]


@context.building_block
def padded(x: Array, value: Array, widths: Sequence[tuple[int, int]]) -> Array:
    return lax.pad(x, value, [(*width, 0) for width in widths])


@lowers(aten.constant_pad_nd, runtime=("value",))
def constant_pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    return padded(x, cast(value, x.dtype), pad_widths(pad, x.ndim))


@padding_rule(aten.constant_pad_nd)
def constant_pad_padding(
    result: Operand, x: Operand, pad: Sequence[Any], value: Any
) -> PaddingRule:
    pairs = zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False)
    changed = {dim: (before, after) for dim, before, after in pairs if (before, after) != (0, 0)}

    def lower(op: PaddedOp) -> Array:
        fill = cast(op.true(value), context.result_dtype())
        image, widths = op[x], [(0, 0)] * x.rank
        for dim, (before, after) in changed.items():
            first, size = op.true(before), op.result_size(dim)
            if isinstance(first, int):
                widths[dim] = first, size.extent - first - image.size(dim).extent
                is_cropped = isinstance(after, int) and after <= 0
                image = image.holding(image.masked([dim] * (not is_cropped), fill))
            else:
                moved = across(jnp.where, [*spread_part(image, dim, first, 1, size.extent), fill])
                axes = (*image.axes[:dim], op.result_axes[dim], *image.axes[dim + 1 :])
                image = Padded(moved, axes)
        return padded(image.array, fill, widths)

    labels = x.labels(changed, ORDERED)
    return PaddingRule({x: labels}, [labels], shapes=pad, lower=lower)


def _register_edge_pad(name: str, source_of: Positions) -> None:
    def taps(x: Array, pad: Sequence[int]) -> dict[int, Taps]:
        return {
            axis: Taps(source_of(np.arange(-before, x.shape[axis] + after), x.shape[axis])[:, None])
            for axis, (before, after) in enumerate(pad_widths(pad, x.ndim))
            if before or after
        }

    def forward(x: Array, pad: Sequence[int]) -> Array:
        return resample(x, taps(x, pad))

    def backward(grad: Array, x: Array, pad: Sequence[int]) -> Array:
        return resample_backward(widen(grad), taps(x, pad), x.shape)

    lowers(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)))(forward)
    lowers(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)))(backward)


def _register_edge_pad_padding(name: str, source_of: Positions) -> None:
    def gather(op: PaddedOp, x: Operand, pad: Sequence[Any], shape: Sequence[int]) -> Any:
        def run(array: Array) -> Array:
            for dim, before in zip(reversed(range(x.rank)), pad[::2], strict=False):
                at = jnp.arange(shape[dim]) - op.true(before)
                array = taken(array, dim, source_of(at, op[x].size(dim).true))
            return array

        return run

    @padding_rule(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)))
    def forward(result: Operand, x: Operand, pad: Sequence[Any]) -> PaddingRule:
        def lower(op: PaddedOp) -> Array:
            return gather(op, x, pad, context.result_shape())(op[x].array)

        labels = x.labels(range(-len(pad) // 2, 0), ORDERED)
        return PaddingRule({x: labels}, [labels], shapes=pad, lower=lower)

    @padding_rule(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)))
    def backward(result: Operand, grad: Operand, x: Operand, pad: Sequence[Any]) -> PaddingRule:
        def lower(op: PaddedOp) -> Array:
            wide = widen(op[grad].array)
            return input_gradient(gather(op, x, pad, wide.shape), op[x].array.shape, wide)

        labels = x.labels(range(-len(pad) // 2, 0), ORDERED)
        operands = {grad: labels, x: labels}
        return PaddingRule(operands, [labels], reduced=[ORDERED], shapes=pad, lower=lower)


_EDGE_PADS: dict[str, Positions] = {
    "reflection_pad": lambda at, size: size - 1 - abs(size - 1 - abs(at)),
    "replication_pad": lambda at, size: at.clip(0, size - 1),
}
for _name, _source_of in _EDGE_PADS.items():
    _register_edge_pad(_name, _source_of)
    _register_edge_pad_padding(_name, _source_of)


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


def _sum_of_shifts(patches: Array, tops: np.ndarray, lefts: np.ndarray, size: Any) -> Array:
    """Add each tap's plane at its corner. Unlike a scatter, this is one fused loop."""
    total = zero = jnp.zeros((), patches.dtype)
    for row, column in np.ndindex(len(tops), len(lefts)):
        plane = patches[..., row, column, :, :]
        edges = zip((tops[row], lefts[column]), size, plane.shape[-2:], strict=True)
        widths = [(int(before), int(whole - before - own)) for before, whole, own in edges]
        total += padded(plane, zero, [(0, 0)] * (plane.ndim - 2) + widths)
    return total


@lowers(aten.col2im)
def col2im(x: Array, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    rows, columns = _patch_positions(size, kernel, dilation, padding, stride)
    patches = widen(x).reshape(*x.shape[:-2], -1, *np.broadcast_shapes(rows.shape, columns.shape))
    top, left = per_dim(padding, 2)
    if set(stride) == {1} and math.prod(patches.shape[-4:-2]) <= _MAX_SHIFTED_COPIES:
        return _sum_of_shifts(patches, rows[:, 0, 0, 0] - top, columns[0, :, 0, 0] - left, size)
    padded = jnp.zeros((*patches.shape[:-4], size[0] + 2 * top, size[1] + 2 * left), patches.dtype)
    return padded.at[..., rows, columns].add(patches)[
        ..., top : top + size[0], left : left + size[1]
    ]


@padding_rule(aten.im2col, aten.col2im)
def im2col_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    batch = range(max(result.rank, x.rank) - 3)
    return PaddingRule({x: batch}, [batch])
