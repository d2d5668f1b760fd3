"""Linear maps in which, along each axis, an output is a weighted sum of a few inputs: its taps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import along, input_gradient


class Taps(NamedTuple):
    """The positions and weights of a resampling, each [output, tap].

    A negative position is no tap: even with weight 0 it would spread NaN.
    """

    positions: np.ndarray
    weights: np.ndarray | None = None


def resample_along(x: Array, axis: int, taps: Taps) -> Array:
    terms = []
    for tap, column in enumerate(taps.positions.T):
        at = (slice(None),) * axis + (column.clip(0).astype(np.int32),)
        term = x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        if taps.weights is not None:
            term *= along(taps.weights[:, tap].astype(x.dtype), axis, x.ndim)
        is_tap = along(column >= 0, axis, x.ndim)
        terms.append(term if is_tap.all() else jnp.where(is_tap, term, 0))
    return sum(terms[1:], terms[0])


@context.building_block
def resample(x: Array, by_axis: Mapping[int, Taps]) -> Array:
    for axis in sorted(by_axis, reverse=True):
        x = resample_along(x, axis, by_axis[axis])
    return x


@context.building_block
def resample_backward(grad: Array, by_axis: Mapping[int, Taps], shape: Sequence[int]) -> Array:
    return input_gradient(lambda x: context.portable_form(resample)(x, by_axis), shape, grad)
