"""The true elements of a padded dimension. A kernel skips the others, and leaves them unwritten."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dynamo_xla.kernels.launch import Buffer, Size, require_equal


class Extent(NamedTuple):
    size: Size
    #: The place of each true element, and then places in the padding. None if they come first.
    places: Buffer = None


def within(extent: Extent | None, size: int) -> Extent:
    """An extent that stays inside a dimension, since addresses come of it. None means all."""
    if extent is None:
        return Extent(size)
    places = extent.places
    if places is not None:
        require_equal((places.shape, (size,)))
        places = jnp.clip(places, 0, size - 1).astype(np.int32)
    return Extent(jnp.clip(jnp.asarray(extent.size, np.int64), 0, size), places)


def leading(extent: Extent | None) -> Extent | None:
    """The extent if its true elements come first. Otherwise the padding has to be computed too."""
    return extent if extent is None or extent.places is None else None


def place_of(places: Any, number: Any) -> Any:
    return number if places is None else places[number]
