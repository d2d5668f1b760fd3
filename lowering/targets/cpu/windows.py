"""A sliding window as shifted copies, which XLA:CPU fuses into one loop."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def window_shifts(
    x: Array, fill: Any, sizes: Any, strides: Any, padding: Any, dilation: Any
) -> Iterator[Array]:
    """For each place in a sliding window, the element there at every position of the window."""
    x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(low, high, 0) for low, high in padding])
    for place in itertools.product(*map(range, sizes)):
        starts = [p * d for p, d in zip(place, dilation, strict=True)]
        columns = zip(x.shape, sizes, place, dilation, strict=True)
        yield jax.lax.slice(x, starts, [n - (k - 1 - p) * d for n, k, p, d in columns], strides)
