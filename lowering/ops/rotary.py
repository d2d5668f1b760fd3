"""Rotary position embeddings as one op, which `passes/rotary.py` puts into a graph."""

import jax.numpy as jnp
import torch
from jax import Array

from dynamo_xla.lowering.ops.common import traced_op
from dynamo_xla.lowering.registry import lowers

rotary = traced_op(
    "rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor", lambda x, cos, sin: torch.empty_like(x)
)


@lowers(rotary)
def rotated(x: Array, cos: Array, sin: Array) -> Array:
    low, high = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-high, low], -1) * sin
