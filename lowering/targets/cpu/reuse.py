"""Making XLA read a value that it has to store anyway, rather than compute it again.

XLA copies cheap ops into each of their readers. Along a residual path, every block then adds up
the results of all the blocks before it, and keeps those alive.
"""

from typing import Any

import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering.ops import scatter
from dynamo_xla.lowering.targets.cpu import channels_last
from dynamo_xla.lowering.targets.cpu.target import CPU

aten = torch.ops.aten


def stored_once(node: Node, value: Any) -> Any:
    is_shared = len(node.users) > 1 and torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (is_shared and channels_last.is_channels_last(value)):
        return value
    if not any(user.target is aten.convolution.default for user in node.users):
        return value
    return channels_last.pointwise(lax.optimization_barrier, [value])


@CPU.replaces(scatter.in_place)
def in_place(written: Array) -> Array:
    """Fused into a reader, the write would be computed twice, and its target copied."""
    return lax.optimization_barrier(written)
