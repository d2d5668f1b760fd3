"""A bundle's ATen graph as JSON, from which a loaded bundle gets the CPU's kernels.

The StableHLO is the program. This is only a second way to it, so a graph that has no form here is
left out, and one that this release cannot lower is ignored. It holds names and numbers, no code.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.bundle import guards
from dynamo_xla.compat import modes, node_meta, operators, symints
from dynamo_xla.lowering import nodes, support

_GETITEM = "getitem"
_CONSTANTS = torch.dtype, torch.layout, torch.memory_format


class _NoForm(Exception):
    pass


def encode(graph: Graph, sizes: Mapping[Any, Any]) -> dict[str, Any] | None:
    """`sizes` maps each of the graph's symbols to the manifest's symbol or number."""
    kept = [n for n in graph.nodes if n.op != "output" and not nodes.is_number(n)]
    kept = [
        n for n in kept if n.op != "call_function" or support.is_tensor_op(n) or nodes.is_getitem(n)
    ]
    numbers = {node: number for number, node in enumerate(kept)}

    def value(x: Any) -> Any:
        if isinstance(x, Node):
            return {"node": numbers[x]} if x in numbers else value(nodes.example(x))
        if isinstance(x, list | tuple):
            return [*map(value, x)]
        if isinstance(x, Tensor):
            return {"tensor": value([x.dtype, x.shape, x.stride()])}
        if isinstance(x, nodes.SYMBOLIC):
            return _size(x, sizes)
        if isinstance(x, float):
            return {"float": x.hex()}  # JSON has no infinity
        if isinstance(x, torch.device) and x.type == "cpu":
            return {"device": x.type}
        if isinstance(x, _CONSTANTS):
            return {"torch": str(x).removeprefix("torch.")}
        if x is None or isinstance(x, bool | int | str):
            return x
        raise _NoForm

    def entry(node: Node) -> list[Any]:
        named = {name: value(each) for name, each in node.kwargs.items()}
        arguments = [] if node.op == "placeholder" else value(node.args)
        return [_name(node), arguments, named, value(nodes.example(node))]

    try:
        return {"nodes": [*map(entry, kept)], "outputs": value(graph.output_node().args[0])}
    except _NoForm:
        return None


def _size(number: Any, sizes: Mapping[Any, Any]) -> Any:
    expr = symints.symbolic_expr(number)
    if not isinstance(number, torch.SymInt) or not expr.free_symbols <= sizes.keys():
        raise _NoForm
    try:
        return {"size": guards.encode(expr.xreplace(sizes))}
    except ValueError:
        raise _NoForm from None


def _name(node: Node) -> str | None:
    if node.op == "placeholder":
        return None
    if nodes.is_getitem(node):
        return _GETITEM
    # as_strided reads the memory around its input, of which nothing is stored.
    is_plain = isinstance(node.target, operators.OpOverload) and "as_strided" not in str(
        node.target
    )
    if not is_plain or support.runs_users_rule(node):
        raise _NoForm
    return str(node.target)


def decode(stored: Mapping[str, Any], sizes: Mapping[str, int]) -> Graph | None:
    """The graph for these sizes, or None if an op is unknown here or has no rule."""
    graph, made = Graph(), list[Node]()

    def value(x: Any) -> Any:
        if not isinstance(x, dict):
            return [*map(value, x)] if isinstance(x, list) else x
        ((kind, content),) = x.items()
        if kind == "tensor":
            dtype, shape, strides = value(content)
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if kind == "torch" and isinstance(constant := vars(torch).get(content), _CONSTANTS):
            return constant
        if kind not in readers:
            raise _NoForm
        return readers[kind](content)

    readers: dict[str, Any] = {
        "node": made.__getitem__,
        "float": float.fromhex,
        "device": torch.device,
    }
    readers["size"] = lambda size: int(guards.value_of(size, sizes))
    try:
        with modes.plain_torch(), modes.fake_mode():
            for name, args, kwargs, result in stored["nodes"]:
                named = {key: value(each) for key, each in kwargs.items()}
                if name is None:
                    made.append(graph.placeholder(f"input_{len(made)}"))
                else:
                    made.append(graph.call_function(_op(name, named), tuple(value(args)), named))
                made[-1].meta[node_meta.EXAMPLE] = value(result)
    except _NoForm:
        return None
    graph.output(value(stored["outputs"]))
    is_own = not any(map(support.runs_users_rule, made))
    return graph if is_own and support.graph_refusal(graph) is None else None


def _op(name: str, named: Mapping[str, Any]) -> Any:
    if name == _GETITEM:
        return operator.getitem
    op: Any = torch.ops
    for part in name.split(".")[:3]:
        op = getattr(op, part, None)
    if not isinstance(op, operators.OpOverload) or not named.keys() <= {
        *operators.argument_names(op)
    }:
        raise _NoForm
    return op
