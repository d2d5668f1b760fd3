"""A sliding window as shifted copies, which XLA:CPU fuses into the loop that reads them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.targets.cpu.layouts import materialize


def window_shifts(
    x: Array, fill: Any, sizes: Any, strides: Any, padding: Any, dilation: Any
) -> Iterator[Array]:
    """For each place in a sliding window, the element there at every position of the window."""
    x = lax.pad(x, jnp.asarray(fill, x.dtype), [(low, high, 0) for low, high in padding])
    x = materialize(x) if any(map(any, padding)) else x  # or every tap would test for the edge
    for place in itertools.product(*map(range, sizes)):
        starts = [p * d for p, d in zip(place, dilation, strict=True)]
        columns = zip(x.shape, sizes, place, dilation, strict=True)
        yield lax.slice(x, starts, [n - (k - 1 - p) * d for n, k, p, d in columns], strides)


def tap_offsets(kernel: Sequence[int], dilation: Sequence[int]) -> np.ndarray:
    """[tap, axis], with the taps in the order in which a weight stores them."""
    return np.indices(kernel).reshape(len(kernel), -1).T * dilation


class Shifts:
    """All shifted copies of an image as one gather, however many taps there are."""

    def __init__(
        self, x: Array, first_axis: int, padding: Sequence[int], strides: Sequence[int]
    ) -> None:
        self._first_axis, self._strides = first_axis, strides
        widths, shape = [(0, 0)] * x.ndim, [*x.shape[:first_axis]]
        # A gather has no strides, so each axis is split into steps and the places within a step.
        for axis, (pad, stride) in enumerate(zip(padding, strides, strict=True), first_axis):
            steps = -(-(x.shape[axis] + 2 * pad) // stride)
            widths[axis] = pad, steps * stride - x.shape[axis] - pad
            shape += steps, stride
        self._image = materialize(jnp.pad(x, widths)).reshape(
            *shape, *x.shape[first_axis + len(strides) :]
        )

    def at(self, offsets: np.ndarray, counts: Sequence[int], tap_axis: int) -> Array:
        """For each offset, `counts` positions from there on. The taps are a new axis."""
        rank = len(counts)
        axes = tuple(range(self._first_axis, self._first_axis + 2 * rank))
        sizes = [*self._image.shape]
        sizes[axes[0] : axes[-1] + 1] = itertools.chain(*((count, 1) for count in counts))
        starts = np.stack(np.divmod(offsets, self._strides), -1).reshape(len(offsets), -1)
        kept = tuple(d for d in range(self._image.ndim - rank + 1) if d != tap_axis)
        numbers = lax.GatherDimensionNumbers(kept, axes[1::2], axes)
        return lax.gather(
            self._image, starts.astype(np.int32), numbers, sizes, mode="promise_in_bounds"
        )


def by_pieces(function: Callable[..., Array], least: float, *batches: Array) -> Array:
    """The stacked results for `least` or more equal parts of the batch, or else for each row."""
    rows = len(batches[0])
    enough = (n for n in range(1, rows) if rows % n == 0 and n >= least)
    count = 1 if context.current().partitioned else next(enough, rows)
    if count == 1:
        return function(*batches)[None]
    pieces = [x.reshape(count, -1, *x.shape[1:]) for x in batches]
    return lax.map(lambda piece: function(*piece), pieces)
