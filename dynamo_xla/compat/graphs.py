"""Editing one of Dynamo's graphs before AOTAutograd traces it."""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

#: Where the functions live that do nothing but compute their result, or write to an argument.
_HOMES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._ops.aten"),
    *("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft", "_operator"),
}
_ASKING_AUTOGRAD = {"requires_grad_", "detach_", "retain_grad", "register_hook", "backward"}


def rewrite_calls(module: GraphModule, rewrite: Callable[[Node], bool]) -> None:
    """In subgraphs too, such as a checkpointed block's. `rewrite` says if it changed the node."""
    for part in module.modules():
        if isinstance(part, GraphModule) and sum(map(rewrite, part.graph.nodes)):
            part.recompile()


def torch_calls(module: GraphModule) -> Iterator[tuple[Node, Callable[..., Any]]]:
    """Yield the calls of torch's own tensor functions, each under the autocast that it had."""
    entered: list[Any] = []
    try:
        for node in module.graph.nodes:
            if node.target is torch.amp._enter_autocast:
                entered.append(node.target(*node.args))
            elif node.target is torch.amp._exit_autocast and entered:
                node.target(entered.pop())
            elif node.op == "get_attr":
                part = operator.attrgetter(node.target)(module)
                is_under_autocast = any("autocast" in str(user.target) for user in node.users)
                if isinstance(part, GraphModule) and not is_under_autocast:
                    yield from torch_calls(part)
            elif node.op == "call_method" and node.target not in _ASKING_AUTOGRAD:
                if method := getattr(torch.Tensor, node.target, None):
                    yield node, method
            elif node.op == "call_function" and getattr(node.target, "__module__", None) in _HOMES:
                yield node, node.target
    finally:
        for each in reversed(entered):
            torch.amp._exit_autocast(each)


def autocast_state() -> Hashable:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
