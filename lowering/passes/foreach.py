"""`_foreach_` ops as one op per tensor. XLA needs no help to batch them."""

from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import node_meta, operators
from dynamo_xla.lowering import nodes

aten = torch.ops.aten
_PREFIX = "_foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def unroll_foreach(graph: Graph) -> None:
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if packet is None or not packet.__name__.startswith(_PREFIX):
            continue
        name = packet.__name__.removeprefix(_PREFIX)
        if operators.is_mutable(node.target) or not all(map(nodes.is_getitem, node.users)):
            continue
        calls = {user: _call_for(name, node, user.args[1]) for user in node.users}
        if None in calls.values():
            continue
        for user, call in calls.items():
            with graph.inserting_before(node):
                single = graph.call_function(*call)  # type: ignore[misc]
            single.meta = node.meta | {node_meta.EXAMPLE: user.meta[node_meta.EXAMPLE]}
            user.replace_all_uses_with(single)
            graph.erase_node(user)
        graph.erase_node(node)


def _call_for(name: str, node: Node, index: Any) -> tuple[Any, tuple[Any, ...], Any] | None:
    def pick(arg: Any) -> Any:
        return arg[index] if isinstance(arg, list | tuple) else arg

    args, kwargs = [*map(pick, node.args)], {k: pick(v) for k, v in node.kwargs.items()}
    if name in ("addcmul", "addcdiv") and len(args) > 3:
        kwargs["value"] = args.pop()
        if _is_tensor(kwargs["value"]):
            return None
    if name == "norm" and len(args) > 2:
        kwargs["dtype"] = args.pop()
    packet = getattr(aten, _RENAMED.get(name, name), None)
    for op in operators.overloads_of(packet) if packet is not None else ():
        if operators.is_functional_kernel(op) and operators.fits(
            op, [*map(_is_tensor, args)], kwargs
        ):
            return op, tuple(args), kwargs
    return None


def _is_tensor(arg: Any) -> bool:
    return isinstance(nodes.example(arg), torch.Tensor)
