"""Resampling and its kin, channels-last, so that each tap is a run of memory."""

from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import taps
from dynamo_xla.lowering.ops.taps import Taps
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU
from dynamo_xla.lowering.targets.cpu.windows import MAX_TERMS, readers

#: A table of gathers may be this many times larger than the scatter that it stands for.
_MAX_WASTE = 12


@CPU.replaces(taps.resample)
def resample(x: Array, by_axis: Mapping[int, Taps]) -> Array:
    only_copies = all(each.positions.shape[1] == 1 for each in by_axis.values())
    prefers_it = layout.is_channels_last if only_copies else layout.suits
    is_moved = min(by_axis, default=0) >= 2 and prefers_it(x)
    y = layout.to_channels_last(x) if is_moved else x
    # From the innermost axis on while the image grows: that gather has the shortest runs.
    grows = all(len(each.positions) >= x.shape[axis] for axis, each in by_axis.items())
    for axis in sorted(by_axis, reverse=grows):
        y = materialize(taps.resample_along(y, axis - is_moved, by_axis[axis]))
    return layout.from_channels_last(y) if is_moved else y


@CPU.replaces(taps.resample_backward)
def resample_backward(grad: Array, by_axis: Mapping[int, Taps], shape: Sequence[int]) -> Array:
    turned = {axis: _transposed(each, shape[axis]) for axis, each in by_axis.items()}
    if all(_is_compact(each.positions) for each in turned.values()):
        return taps.resample(grad, turned)
    return context.portable_form(taps.resample_backward)(grad, by_axis, shape)


def _transposed(forward: Taps, size: int) -> Taps:
    table = readers(forward.positions, size)
    weights = None if forward.weights is None else forward.weights.ravel()[table]
    return Taps(table // forward.positions.shape[1], weights)


def _is_compact(positions: np.ndarray) -> bool:
    return positions.shape[1] <= 2 * MAX_TERMS and (positions >= 0).mean() * _MAX_WASTE >= 1
