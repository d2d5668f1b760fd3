"""Turning `x * cos + rotate_half(x) * sin` into one op. XLA:CPU does not vectorise its `cat`."""

from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.rotary import rotary

aten = torch.ops.aten


def fuse_rotary(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if not node.kwargs and (operands := _operands(*node.args)):
            node.target, node.args = rotary, operands
    parts = aten.mul.Tensor, aten.cat.default, aten.neg.default, aten.slice.Tensor
    nodes.remove_unused(graph, lambda node: node.target in parts)


def _arguments(node: Any, target: Any) -> Any:
    return node.args if isinstance(node, Node) and node.target is target else ()


def _operands(first: Any, second: Any) -> tuple[Node, ...] | None:
    match _arguments(first, aten.mul.Tensor), _arguments(second, aten.mul.Tensor):
        case (Node() as x, Node() as cos), (turned, Node() as sin):
            own, *tables = nodes.example([x, cos, sin])
            fits = all(_is_table_for(own, table) for table in tables)
            return (x, cos, sin) if fits and _rotates_half(turned, x) else None
    return None


def _is_table_for(x: torch.Tensor, table: torch.Tensor) -> bool:
    is_alike = x.dim() == table.dim() == 4 and x.dtype == table.dtype and x.is_floating_point()
    return (
        is_alike
        and x.shape[3] == table.shape[3]
        and all(n in (1, m) for n, m in zip(table.shape, x.shape, strict=True))
    )


def _rotates_half(node: Any, x: Node) -> bool:
    width = nodes.example(x).shape[3]

    def is_half(part: Any, start: int) -> bool:
        match _arguments(part, aten.slice.Tensor):
            case (source, 3 | -1, first, stop):
                return source is x and first == start and 2 * (min(stop, width) - start) == width
        return False

    match _arguments(node, aten.cat.default):
        case ([negated, low], 3 | -1):
            (high,) = _arguments(negated, aten.neg.default) or (None,)
            return is_half(low, 0) and is_half(high, width // 2)
    return False
