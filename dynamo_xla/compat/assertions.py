"""`torch._check_tensor_all`, which Dynamo traces as a read of a value and checks on that number."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node

from dynamo_xla.compat import graphs
from dynamo_xla.compat.patching import replaced

_FAILED = "Expected cond to be True, but got False."
_ASSERT = torch.ops.aten._assert_scalar.default


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """torch 2.11 puts the whole function into the graph, and then fails on its read of a value."""
    check = torch._check_tensor_all_with

    def check_without_reading(error: Any, condition: Any, message: Any = None) -> None:
        if not is_fake(condition):
            return check(error, condition, message)
        return torch._assert_async(condition.all(), message() if message else _FAILED)

    rules = trace_rules.torch_non_c_binding_in_graph_functions
    with contextlib.ExitStack() as stack:
        if "torch._check_tensor_all" in rules:
            stack.enter_context(replaced(torch, "_check_tensor_all_with", check_without_reading))
        yield


def keep_on_the_device(module: GraphModule) -> None:
    """Turn a `.item()` that is only asserted into an assertion on the tensor."""
    graphs.rewrite_calls(module, _as_tensor_assertion)


def _as_tensor_assertion(node: Node) -> bool:
    if (node.op, node.target) != ("call_method", "item"):
        return False
    asserted = [user for user in node.users if user.target is _ASSERT]
    derived = _derived_from(node)
    if not asserted or not all(_only_checks(each, {node, *derived}) for each in derived):
        return False
    message = str(asserted[-1].args[1])
    if message.startswith("Runtime assertion failed"):
        message = _FAILED
    for each in sorted(derived, reverse=True):
        node.graph.erase_node(each)
    node.op, node.target, node.args = "call_function", torch._assert_async, (node.args[0], message)
    node.meta = {key: value for key, value in node.meta.items() if "stack" in key}
    return True


def _derived_from(node: Node) -> set[Node]:
    found, pending = set[Node](), [node]
    while pending:
        fresh = pending.pop().users.keys() - found
        found |= fresh
        pending += fresh
    return found


def _only_checks(node: Node, known: set[Node]) -> bool:
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return (is_arithmetic or node.target in (torch.sym_ite, _ASSERT)) and set(
        node.all_input_nodes
    ) <= known
