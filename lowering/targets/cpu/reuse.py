"""Making XLA read a value that it has to store anyway, rather than compute it again.

XLA copies cheap ops into each of their readers. Along a residual path, every block then adds up
the results of all the blocks before it, and keeps those alive.
"""

from typing import Any

import jax
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import recurrent, scatter
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu import layout
from dynamo_xla.lowering.targets.cpu.layout import materialize
from dynamo_xla.lowering.targets.cpu.target import CPU

aten = torch.ops.aten
#: A note on a value that exists only inside a loop: the stored arrays that it is computed from.
_SOURCES = "sources"
#: From this many on, reading them again costs more than writing the value and reading that.
_MANY_SOURCES = 3
#: After their sums, these compute their first result in a loop that XLA copies like any other.
_NORMS = aten.native_layer_norm.default, aten.native_layer_norm_backward.default
#: XLA takes these for cheap, and would compute a table of rotary angles again for every head.
_TRIGONOMETRIC = aten.sin.default, aten.cos.default, aten.tan.default


def stored_once(node: Node, operands: Any, value: Any, is_pointwise: bool) -> Any:
    if node.target in _NORMS and value[0] is not None:
        return [_normalised(node, operands, value[0]), *value[1:]]
    is_fused = is_pointwise or nodes.is_view(node) or node.target is aten.clone.default
    if not (is_fused and isinstance(value, jax.Array)):
        return value
    if node.target in _TRIGONOMETRIC:
        return layout.pointwise(lax.optimization_barrier, [value])
    sources = frozenset().union(*(_sources(x, value) for x in operands))
    if len(node.users) > 1 and not (nodes.is_view(node) and _changes_order(node)):
        is_convolved = any(user.target is aten.convolution.default for user in node.users)
        is_image = is_convolved and layout.is_channels_last(value)
        if len(sources) >= _MANY_SOURCES or (is_image and is_pointwise):
            return layout.pointwise(lax.optimization_barrier, [value])
    context.note(value, _SOURCES, sources)
    return value


def _normalised(node: Node, operands: Any, value: Array) -> Array:
    firsts = (item for item in node.users if nodes.is_getitem(item) and item.args[1] == 0)
    if sum(len(item.users) for item in firsts) > 1:
        return lax.optimization_barrier(value)
    context.note(value, _SOURCES, frozenset().union(*(_sources(x, value) for x in operands)))
    return value


def _changes_order(view: Node) -> bool:
    return not symints.looks_contiguous(nodes.example(view))


def _sources(operand: Any, value: Array) -> frozenset[int]:
    if not isinstance(operand, jax.Array) or simplifier.is_constant(operand):
        return frozenset()
    sources = context.noted(operand, _SOURCES)
    if sources is not None:
        return sources
    is_broadcast = isinstance(value.size, int) and operand.size * 4 <= value.size
    return frozenset() if is_broadcast or operand.ndim == 0 else frozenset([id(operand)])


@CPU.replaces(scatter.in_place)
def in_place(written: Array) -> Array:
    """Put a barrier on an in-place write.

    Fused into a reader, it would be computed twice and copied.
    """
    return lax.optimization_barrier(written)


CPU.replaces(recurrent.in_memory)(materialize)
