"""Fourier transforms. The `torch.fft` functions reach these three ops."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering.ops.common import (
    aten,
)
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.registry import lowers


def _unscaled(x: Array, dims: Sequence[int], forward: bool) -> Array:
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


def _normalised(y: Array, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Array:
    """Scale a transform.

    Mode 0 leaves the result, 1 divides by the root of the length, 2 by the length.
    """
    return y * math.prod(shape[dim] for dim in dims) ** (-normalization / 2)


@lowers(aten._fft_c2c)
def complex_to_complex(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    return _normalised(_unscaled(x, dims, forward), x.shape, dims, normalization)


@lowers(aten._fft_r2c)
def real_to_complex(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    return _normalised(_unscaled(last, dims[:-1], True), x.shape, dims, normalization)


@lowers(aten._fft_c2r)
def complex_to_real(x: Array, dims: Sequence[int], normalization: int, length: int) -> Array:
    y = jnp.fft.irfft(_unscaled(x, dims[:-1], False), length, dims[-1], norm="forward")
    return _normalised(y, y.shape, dims, normalization)


@padding_rule(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def fft_padding(result: Operand, x: Operand, dims: Sequence[int], *_: Any) -> PaddingRule:
    return PaddingRule({x: x.labels(dims)}, [x.labels(dims)])
