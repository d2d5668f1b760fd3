"""Questions about the nodes of an ATen graph."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dynamo_xla.compat import node_meta, operators
from dynamo_xla.user_code import SourceLine, user_line

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# This package's own keys in `Node.meta`. Those of torch are in `compat/node_meta.py`.
#: The constant or subgraph of a `get_attr` node in a graph that no module owns.
ATTRIBUTE = "xla_attribute"
#: On a placeholder: the input as the user knows it.
INPUT = "xla_input"
#: On a number's placeholder: it is a run-time input, although it is not symbolic.
RUNTIME = "xla_runtime"
#: Ops with the same site draw the same random numbers.
RANDOM_SITE = "xla_random_site"
_NO_MODULE = torch.nn.Module()


def example(arg: Any) -> Any:
    """The fake tensor or symbolic number that an argument had when it was traced."""
    return (
        torch.fx.map_arg(arg, lambda node: node.meta.get(node_meta.EXAMPLE))
        if arg is not None
        else None
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def named_arguments(node: Node) -> dict[str, Any]:
    return operators.by_name(node.target, node.args, node.kwargs)


def argument(node: Node, name: str, default: Any = None) -> Any:
    """The traced value of one argument, by its name in the schema."""
    return example(named_arguments(node).get(name, default))


def op_name(node: Node) -> str:
    target: Any = node.target
    if target is operators.with_effects:
        target = node.args[1]
    elif (
        isinstance(target, operators.HigherOrderOperator) and "auto_functionalized" in target.name()
    ):
        target = node.args[0]
    if isinstance(target, operators.OpOverload):
        return str(target)
    return str(getattr(target, "__name__", target))


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_getitem(node):
        return is_view(source_of(node))
    target = node.target
    return isinstance(target, operators.OpOverload) and (
        target is aten._unsafe_view.default or (target.is_view and target.namespace == "aten")
    )


def source_of(node: Node) -> Node:
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def view_root(node: Node) -> Node:
    """The node that owns the memory which `node` views."""
    while is_view(node):
        node = source_of(node)
    return node


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get(node_meta.EXAMPLE), (*SYMBOLIC, int, float))


def attribute(node: Node) -> Any:
    """The constant or subgraph behind a `get_attr` node."""
    if ATTRIBUTE in node.meta:
        return node.meta[ATTRIBUTE]
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def subgraphs(node: Node) -> Iterator[GraphModule]:
    for arg in node.all_input_nodes:
        if arg.op == "get_attr" and isinstance(value := attribute(arg), GraphModule):
            yield value


def line_of(node: Node) -> SourceLine | None:
    return user_line(node.meta.get(node_meta.STACK_TRACE))


def is_weight(node: Node) -> bool:
    return getattr(node.meta.get(INPUT), "is_weight", False)


def remove_unused(graph: torch.fx.Graph, may_go: Callable[[Node], bool]) -> None:
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or not may_go(node))


class GraphInterpreter(torch.fx.Interpreter):
    """Runs a graph that no module owns. Afterwards `env` holds the value of every node."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        super().__init__(_NO_MODULE, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        return attribute(node) if node.op == "get_attr" else super().run_node(node)
