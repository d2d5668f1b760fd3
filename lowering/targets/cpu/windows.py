"""Sliding windows as shifted copies and as gathers, which XLA:CPU fuses into their reader.

Its own windows, and its scatters, go element by element.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering.ops.common import along
from dynamo_xla.lowering.targets.cpu.layout import materialize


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


#: The most gathers in one sum.
MAX_TERMS = 64


def readers(positions: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` places, the flat indices of the positions that name it; then -1."""
    flat = positions.ravel()
    (inside,) = np.nonzero((flat >= 0) & (flat < size))
    by_place = inside[np.argsort(flat[inside], kind="stable")]
    places = flat[by_place]
    ranks = np.arange(len(places)) - np.searchsorted(places, places)
    table = np.full((size, ranks.max(initial=0) + 1), -1)
    table[places, ranks] = by_place
    return table


class Overlaps:
    """For each pixel of an image, the windows that cover it and the taps with which they do."""

    def __init__(
        self,
        sizes: Sequence[int],
        counts: Sequence[int],
        kernel: Sequence[int],
        *steps: Sequence[int],
    ) -> None:
        """There are `counts` windows. `steps` are their stride, padding and dilation."""
        self.sizes, self._counts, self._kernel = sizes, counts, kernel
        self._tables = [
            readers(np.arange(count)[:, None] * s + np.arange(k) * d - p, size)
            for size, count, k, s, p, d in zip(sizes, counts, kernel, *steps, strict=True)
        ]
        self.are_few = math.prod(table.shape[1] for table in self._tables) <= MAX_TERMS

    def terms(self) -> Iterator[tuple[Array, Array, Array]]:
        """Over the pixels: whether there is another window, its flat index, and its tap's."""
        rank = len(self.sizes)
        for columns in itertools.product(*(table.T for table in self._tables)):
            exists, window, tap = jnp.array(True), jnp.int32(0), jnp.int32(0)
            for axis, column in enumerate(columns):
                at, place = np.divmod(column.clip(0).astype(np.int32), self._kernel[axis])
                if column.min() < 0:
                    exists &= along(column >= 0, axis, rank)
                window = window * self._counts[axis] + along(at, axis, rank)
                tap = tap * self._kernel[axis] + along(place, axis, rank)
            yield exists, window, tap


def taken(x: Array, index: Array | np.ndarray, axis: int) -> Array:
    at = (slice(None),) * axis + (index,)
    return x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def total(terms: Iterator[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
