"""Keeping XLA's algebraic simplifier from changing results.

It rewrites `log(exp(x))` to `x`, `(x + c) - c` to `x` and the like, which hides overflow and
rounding. Switching the pass off is slow, so a barrier goes between just the pairs it would merge.
"""

from typing import Any

import jax
from jax import lax
from torch.fx import Node

from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.promotion import is_exact
from dynamo_xla.lowering.workaround import workaround

_FAMILY = {"sub": "add", "rsub": "add", "reciprocal": "div", "true_divide": "div"}
_PASS_THROUGH = {"clone", "_to_copy", "convert_element_type"}

#: Consumer, and the producers that the simplifier would merge it with.
_MERGED = {
    "log": {"exp", "pow", "sqrt", "rsqrt"},
    "log2": {"exp", "pow", "sqrt", "rsqrt"},
    "log10": {"exp", "pow", "sqrt", "rsqrt"},
    "div": {"exp", "pow", "div"},
    "pow": {"exp", "pow"},
    "sqrt": {"pow", "mul"},
    "rsqrt": {"pow", "div"},
}


@workaround()
def shield_operands(node: Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
    consumer = _family(node)
    if consumer not in _MERGED and consumer not in ("add", "mul"):
        return args
    return tuple(
        lax.optimization_barrier(value)
        if isinstance(value, jax.Array)
        and not is_exact(value.dtype)
        and _would_merge(node, consumer, _producer(arg))
        else value
        for arg, value in zip(node.args, args, strict=True)
    )


def _would_merge(node: Node, consumer: str, producer: Node) -> bool:
    family = _family(producer)
    if consumer == "mul" and family == "exp":
        return all(_family(_producer(arg)) == "exp" for arg in node.all_input_nodes)
    if consumer in ("add", "mul"):
        return family == consumer and _has_constant(node) and _has_constant(producer)
    if (consumer, family) == ("sqrt", "mul"):
        return producer.args[0] is producer.args[1]
    return family in _MERGED[consumer]


def _has_constant(node: Node) -> bool:
    """Whether an operand is known at compile time: a number, a size, or a filled tensor."""
    return any(
        not isinstance(arg, Node) or nodes.is_number(arg) or _is_filled(_producer(arg))
        for arg in node.args[:2]
    )


def _is_filled(node: Node) -> bool:
    name = _family(node).removeprefix("new_").removesuffix("_like")
    return name in ("full", "ones", "scalar_tensor", "fill")


def _producer(node: Any) -> Node:
    while nodes.is_view(node) or _family(node) in _PASS_THROUGH:
        node = nodes.source_of(node)
    return node


def _family(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    name = packet.__name__ if packet is not None else ""
    return _FAMILY.get(name, name)
