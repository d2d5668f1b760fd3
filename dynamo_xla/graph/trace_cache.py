"""AOTAutograd's inference graphs on disk, so that a later process need not trace them again.

A graph is kept only where the key can hold all that tracing depends on: every op is torch's own,
every size is fixed, and AOTAutograd's wrapper has nothing to do but count writes.
"""

import json
import os
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dynamo_xla.compat import aten, dynamo
from dynamo_xla.graph import graph_json
from dynamo_xla.graph.graph_json import Unstorable, value_to_json
from dynamo_xla.lowering import nodes
from dynamo_xla.runtime import disk_cache

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_MODULES = ("builtins", "math", "_operator")


@dataclass(frozen=True)
class Trace:
    module: GraphModule
    #: The inputs whose version counters a call must raise.
    written: Sequence[int]


def key_for(module: GraphModule, example_inputs: Sequence[Any]) -> str | None:
    """The key of one of Dynamo's graphs, or None if its trace cannot be kept."""
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs)
    state = dynamo.tracing_state() if plain and disk_cache.limit_bytes() else None
    if state is None:
        return None
    try:
        rows = [_describe(node) for node in module.graph.nodes]
    except Unstorable:
        return None
    firsts: dict[int, int] = {}
    sharing = [firsts.setdefault(id(x.untyped_storage()), i) for i, x in enumerate(example_inputs)]
    kinds = [(x.requires_grad, x.is_inference()) for x in example_inputs]
    return disk_cache.key_for("trace", json.dumps(rows), sharing, kinds, state)


def _describe(node: Node) -> list[Any]:
    target: Any = node.target
    if node.op == "get_attr":
        target = graph_json.constant_to_json(nodes.attribute(node))
    elif node.op == "call_function":
        target = _name_in_torch(target)
    elif node.op == "call_method":
        target = target, _name_in_torch(getattr(torch.Tensor, target, None))
    elif node.op == "call_module":
        raise Unstorable("a module")
    example = node.meta.get("example_value")
    examples = [value_to_json(tensor) for tensor in nodes.tensors_in(example)]
    if isinstance(example, nodes.SYMBOLIC):
        raise Unstorable("a symbolic number")
    arguments = value_to_json((node.args, node.kwargs))
    return [node.op, node.name, target, arguments, examples, node.meta.get("stack_trace")]


def _name_in_torch(function: Any) -> str:
    """A name that stands for the same code wherever torch has the same version."""
    if isinstance(function, aten.OpOverload | aten.OpOverloadPacket):
        if str(function).startswith(("aten.", "prims.")):
            return str(function)
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        if code.co_filename.startswith(_TORCH_FOLDER):
            # A closure's code may be torch's while what it calls is not.
            held = [cell.cell_contents for cell in function.__closure__ or ()]
            inner = [_name_in_torch(x) if callable(x) else value_to_json(x) for x in held]
            return f"{code.co_filename}:{code.co_firstlineno}:{function.__qualname__}{inner}"
    elif isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType):
        owner = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
        if owner in sys.modules and (owner in _STANDARD_MODULES or owner.split(".")[0] == "torch"):
            return f"{owner}.{function.__name__}"
    raise Unstorable("a function that is not torch's")


def load(key: str) -> Trace | None:
    entry = disk_cache.load(key, disk_cache.TRACE)
    return entry and Trace(graph_json.from_json(json.loads(entry[1])), entry[0])


def serialised(trace: Trace) -> tuple[list[int], bytes] | None:
    """To be called before passes change the graph."""
    try:
        return [*trace.written], json.dumps(graph_json.to_json(trace.module.graph)).encode()
    except Unstorable:
        return None


def store(key: str, entry: tuple[list[int], bytes]) -> None:
    disk_cache.store(key, *entry, disk_cache.TRACE)
