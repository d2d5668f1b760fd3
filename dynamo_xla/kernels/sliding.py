"""The geometry of a convolution of NHWC images."""

from typing import Any, NamedTuple

from jax import Array

from dynamo_xla.kernels.extents import Extent, leading, within
from dynamo_xla.kernels.launch import Size, require_equal


class Axis(NamedTuple):
    """How a window moves along one axis of an image. Past either edge it reads zeros."""

    size: Size
    taps: Size
    stride: Size
    padding: Size
    dilation: Size
    #: The size of the result.
    positions: Size

    def first_tap(self, position: Any) -> Any:
        return position * self.stride - self.padding


class Sliding(NamedTuple):
    down: Axis
    across: Axis
    groups: int
    #: The true images of a padded batch.
    images: Extent | None = None

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def positions(self) -> int:
        return self.down.positions * self.across.positions

    def true_images(self, x: Array) -> Size:
        return within(leading(self.images), len(x)).size

    def true_pixels(self, each: int) -> Extent | None:
        """Of a matrix with `each` rows for an image."""
        return (images := leading(self.images)) and Extent(images.size * each)

    def require(self, x: Array) -> None:
        require_equal((x.shape[1:3], (self.down.size, self.across.size)))
        require_equal((x.shape[3] % self.groups, 0))
