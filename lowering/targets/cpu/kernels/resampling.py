"""Resizing, edge padding and adaptive pooling of images that are not channels-last."""

from collections.abc import Mapping, Sequence

from jax import Array

from dynamo_xla.kernels import resample as kernel
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import pooling, taps
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.taps import Taps
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.kernels import target
from dynamo_xla.lowering.targets.cpu.kernels.target import kernel_block, kernel_rule


@kernel_block(taps.resample)
def resample(x: Array, by_axis: Mapping[int, Taps]) -> Array | None:
    last, stored = x.ndim - 1, target.stored(x)
    if not (target.takes(x) and target.is_large(x)) or layout.is_channels_last(stored):
        return None
    is_planar = {*by_axis} == {last - 1, last} and x.shape[last] <= kernel.MAX_WIDTH
    if not (is_planar or {*by_axis} == {last}) or not all(
        t.positions.size for t in by_axis.values()
    ):
        return None
    tables = {axis: kernel.Table.of(*each, x.shape[axis]) for axis, each in by_axis.items()}
    dtype = context.result_dtype()  # this is every rule's last step
    return kernel.resample(stored, tables.get(last - 1), tables[last], dtype)


@kernel_rule(aten._adaptive_avg_pool2d.default)
def adaptive_average(x: Array, pooled: Sequence[int]) -> Array | None:
    return resample(x, pooling.adaptive_taps(x, pooled)) if min(pooled) > 0 else None
