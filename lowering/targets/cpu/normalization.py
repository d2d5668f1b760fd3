"""Norms that read their input as it lies, channels-last or not."""

from jax import Array

from dynamo_xla.lowering.ops import normalization
from dynamo_xla.lowering.promotion import cast, widen
from dynamo_xla.lowering.targets.cpu.layout import (
    from_channels_last,
    is_channels_last,
    moved,
)
from dynamo_xla.lowering.targets.cpu.target import CPU


class _ChannelsLast(normalization.Image):
    """[row, *pixel, channel]."""

    def __init__(self, like: Array) -> None:
        self.like, self.pixel_axes = like, tuple(range(1, like.ndim - 1))

    def of(self, x: Array) -> Array:
        return widen(moved(x))

    def vector(self, by_channel: Array) -> Array:
        return widen(by_channel)

    def result(self, y: Array) -> Array:
        return from_channels_last(cast(y, self.like.dtype))


@CPU.replaces(normalization.image_layout)
def image_layout(x: Array) -> normalization.Image:
    return _ChannelsLast(x) if is_channels_last(x) else normalization.Image(x)
