"""Scans and order statistics along the last axis."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from dynamo_xla.kernels import scans as scan_kernels
from dynamo_xla.kernels import selection
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import reductions, sorting
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.targets.cpu.kernels.target import is_along_rows, kernel_block, kernel_rule


@kernel_rule(aten.cumsum.default)
def cumsum(x: Array, dim: int, *, dtype: object = None) -> Array | None:
    suits = is_along_rows(x, dim) and x.dtype == context.result_dtype()
    return scan_kernels.cumsum(x) if suits else None


def _cumulative_extreme(largest: bool, x: Array, dim: int) -> list[Array] | None:
    return scan_kernels.cumulative_extreme(x, largest=largest) if is_along_rows(x, dim) else None


kernel_rule(aten.cummax.default)(functools.partial(_cumulative_extreme, True))
kernel_rule(aten.cummin.default)(functools.partial(_cumulative_extreme, False))


@kernel_block(reductions.argminmax)
def argminmax(locate: Callable[..., Array], x: Array, axis: int) -> Array | None:
    order = selection.LARGEST if locate is jnp.argmax else selection.ARGMIN
    return selection.top_k(x, 1, order)[..., 0] if is_along_rows(x, axis) else None


@kernel_block(sorting.top_k_indices)
def top_k_indices(x: Array, k: int, largest: bool) -> Array | None:
    if not (is_along_rows(x, -1) and 0 < k <= min(selection.MAX_K, x.shape[-1])):
        return None
    return selection.top_k(x, k, selection.LARGEST if largest else selection.SMALLEST)


@kernel_block(sorting.index_of_rank)
def index_of_rank(x: Array, rank: Array) -> Array | None:
    return selection.select(x, rank)[..., None] if is_along_rows(x, -1) else None
