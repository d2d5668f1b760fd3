"""A hash that determines what a graph computes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.lowering import nodes


def fingerprint(graph: Graph) -> str:
    return hashlib.sha256("\n".join(_lines(graph)).encode()).hexdigest()


def _lines(graph: Graph) -> Iterator[str]:
    position: dict[Node, str] = {}
    for node in graph.nodes:
        position[node] = f"%{len(position)}"
        target = ""
        if node.op == "get_attr":
            target = _constant(nodes.attribute(node))
        elif node.op == "call_function":
            target = f"{getattr(node.target, '__module__', '')}.{nodes.op_name(node)}"
        arguments = torch.fx.map_arg((node.args, node.kwargs), position.__getitem__)
        yield f"{node.op} {target} {arguments!r} {_type(nodes.example(node))}"


def _constant(value: Any) -> str:
    if isinstance(value, GraphModule):
        return fingerprint(value.graph)
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(numpy_copy(value).tobytes()).hexdigest()
    return repr(value)


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{[*value.shape]}{value.stride()}{value.storage_offset()}"
    if isinstance(value, list | tuple):
        return str([_type(item) for item in value])
    return str(value) if isinstance(value, (*nodes.SYMBOLIC, int, float)) else ""
