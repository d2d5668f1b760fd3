"""One op as a functional graph, with trailing `copy_` nodes for what it writes."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.compat import modes, node_meta, operators, pytree
from dynamo_xla.lowering import nodes

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Argument:
    """The place of a tensor or of a run-time scalar among an op's arguments."""

    index: int
    kind: Any

    def __repr__(self) -> str:
        return repr(self.kind)


def graph_of(op: Any, functional: Any, positional: int, template: Any, inputs: list[Any]) -> Graph:
    """Build the graph of one op.

    `template` holds its arguments by name, with an `Argument` for each input.
    """
    graph, targets = Graph(), operators.written_arguments(op)
    with modes.plain_torch(), modes.fake_mode():
        placeholders = [_placeholder(graph, index, value) for index, value in enumerate(inputs)]
        named = pytree.tree_map(
            lambda x: placeholders[x.index] if isinstance(x, Argument) else x, template
        )
        args, kwargs = tuple(named.values())[:positional], dict(list(named.items())[positional:])
        read = {name: value for name, value in kwargs.items() if name not in targets}
        call = graph.call_function(functional, args, read)
        call.meta[node_meta.EXAMPLE] = functional(*nodes.example(args), **nodes.example(read))
        written = pytree.tree_leaves([named[name] for name in targets])
        if written:  # torch's own checks: casts, broadcasting, the size of `out=`
            shapes = [nodes.example(node).shape for node in written]
            op(*nodes.example(args), **nodes.example(kwargs))
            if shapes != [nodes.example(node).shape for node in written]:
                raise ValueError("out= has to be resized")
    results = _items(graph, call)
    returned: Any = (
        results if isinstance(call.meta[node_meta.EXAMPLE], list | tuple) else results[0]
    )
    if op is aten.native_batch_norm.default:
        is_training = args[5] and functional is not op
        returned, written, results = tuple(results[:3]), [*args[3:5]] * is_training, results[3:]
    elif op.name().startswith("aten::_foreach") and written:
        returned = None
    elif written:
        returned = written[0] if len(written) == 1 else tuple(written)
    for target, value in zip(written, results, strict=False):
        graph.call_function(aten.copy_.default, (target, value)).meta[node_meta.EXAMPLE] = (
            nodes.example(target)
        )
    graph.output(returned)
    return graph


def _placeholder(graph: Graph, index: int, value: Any) -> Node:
    node = graph.placeholder(f"input_{index}")
    if isinstance(value, Tensor):
        node.meta[node_meta.EXAMPLE] = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
    else:
        node.meta.update({node_meta.EXAMPLE: value, nodes.RUNTIME: True})
    return node


def _items(graph: Graph, call: Node) -> list[Any]:
    values = call.meta[node_meta.EXAMPLE]
    if not isinstance(values, list | tuple):
        return [None if values is None else call]
    items: list[Any] = [None] * len(values)
    for index, value in enumerate(values):
        if value is not None:
            items[index] = graph.call_function(operator.getitem, (call, index))
            items[index].meta[node_meta.EXAMPLE] = value
    return items
