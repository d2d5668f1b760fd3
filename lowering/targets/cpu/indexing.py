"""One index for each element. Given several, XLA:CPU first writes out a table of them all."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import indexing
from dynamo_xla.lowering.targets.cpu.layouts import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(indexing.addressed)
def addressed(x: Array, at: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
    is_small = isinstance(x.size, int) and x.size <= np.iinfo(np.int32).max
    if len(at) == 1 or not is_small or context.current().partitioned:
        return x, tuple(at)
    flat = at[0].astype(np.int32)
    for index, size in zip(at[1:], x.shape[1:], strict=False):
        flat = flat * size + index.astype(np.int32)
    return x.reshape(math.prod(x.shape[: len(at)]), *x.shape[len(at) :]), (materialize(flat),)
