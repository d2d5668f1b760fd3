"""An ATen graph of fixed sizes as JSON, and back. Loading runs no code from the data."""

import base64
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.compat import aten as compat
from dynamo_xla.dtypes import TO_NUMPY, name_of, numpy_copy, tensor_copy
from dynamo_xla.lowering import nodes

_MAX_CONSTANT_BYTES = 1 << 20
_ENUMERATIONS = torch.dtype, torch.layout, torch.memory_format
_PLAIN = type(None), bool, int, float, str


class Unstorable(Exception):
    """The graph holds something that JSON would not bring back whole."""


def value_to_json(value: Any) -> Any:
    """An argument or an example value. Anything but a list or a plain value becomes a dict."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, Tensor):
        return {"tensor": _tensor_type(value)}
    if isinstance(value, list):
        return [*map(value_to_json, value)]
    if isinstance(value, tuple):
        return {"tuple": [*map(value_to_json, value)]}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"dict": {key: value_to_json(item) for key, item in value.items()}}
    if isinstance(value, _ENUMERATIONS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if isinstance(value, slice):
        return {"slice": value_to_json([value.start, value.stop, value.step])}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise Unstorable(type(value).__name__)


def _tensor_type(tensor: Tensor) -> list[Any]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise Unstorable("a tensor that strides do not describe")
    shape, strides, offset = [*tensor.shape], [*tensor.stride()], tensor.storage_offset()
    room = compat.storage_bytes(tensor)
    if any(type(size) is not int for size in (*shape, *strides, offset, room)):
        raise Unstorable("a symbolic size")
    return [name_of(tensor.dtype), str(tensor.device), shape, strides, offset, room]


def constant_to_json(value: Any) -> Any:
    if type(value) is not Tensor or value.dtype not in TO_NUMPY or not value.is_cpu:
        raise Unstorable("an attribute that is not a plain tensor")
    if value.nbytes > _MAX_CONSTANT_BYTES or not value.is_contiguous():
        raise Unstorable("a large or strided constant")
    with compat.plain_torch():
        content = numpy_copy(value).tobytes()
    return [*_tensor_type(value)[:3], base64.b64encode(content).decode()]


def _constant_from_json(data: Any) -> Tensor:
    dtype, _, shape, content = data
    flat = np.frombuffer(base64.b64decode(content), TO_NUMPY[getattr(torch, dtype)])
    return tensor_copy(flat.reshape(shape))


def _target_to_json(node: Node) -> Any:
    if node.op == "get_attr":
        return constant_to_json(nodes.attribute(node))
    if node.op != "call_function" or nodes.is_getitem(node):
        return None
    if isinstance(node.target, compat.OpOverload) and node.target.namespace in ("aten", "prims"):
        return str(node.target)
    raise Unstorable(str(node.target))


def to_json(graph: Graph) -> Any:
    stack_traces: dict[str | None, int] = {}
    rows = [
        [
            node.op,
            node.name,
            _target_to_json(node),
            value_to_json((node.args, node.kwargs)),
            value_to_json(node.meta.get("val")),
            stack_traces.setdefault(node.meta.get("stack_trace"), len(stack_traces)),
        ]
        for node in graph.nodes
    ]
    return {"nodes": rows, "stack_traces": [*stack_traces]}


def from_json(data: Any) -> torch.fx.GraphModule:
    module, reader = torch.fx.GraphModule(torch.nn.Module(), Graph()), _Reader()
    with compat.plain_torch():
        for op, name, target, arguments, example, stack_trace in data["nodes"]:
            if op == "get_attr":
                setattr(module, name, _constant_from_json(target))
            if op == "call_function":
                target = operator.attrgetter(target)(torch.ops) if target else operator.getitem
            else:
                target = name
            args, kwargs = reader.value(arguments)
            node = module.graph.create_node(op, target, args, kwargs, name)
            node.meta["val"] = reader.value(example)
            node.meta["stack_trace"] = data["stack_traces"][stack_trace]
            reader.nodes[name] = node
    return module


class _Reader:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._fake_mode = compat.fake_mode()
        #: Most types occur many times, and a fake tensor is slow to make.
        self._examples: dict[str, Tensor] = {}

    def value(self, data: Any) -> Any:
        if isinstance(data, list):
            return [*map(self.value, data)]
        if not isinstance(data, dict):
            return data
        ((kind, content),) = data.items()
        match kind:
            case "node":
                return self.nodes[content]
            case "tensor":
                return self._example(content)
            case "tuple":
                return (*map(self.value, content),)
            case "dict":
                return {key: self.value(item) for key, item in content.items()}
            case "torch":
                return getattr(torch, content)
            case "device":
                return torch.device(content)
            case "complex":
                return complex(*content)
            case "slice":
                return slice(*self.value(content))
        return Ellipsis

    def _example(self, kind: list[Any]) -> Tensor:
        key = repr(kind)
        if key not in self._examples:
            name, device, shape, strides, offset, room = kind
            dtype = getattr(torch, name)
            with self._fake_mode:
                storage = torch.empty(room // dtype.itemsize, dtype=dtype, device=device)
                self._examples[key] = storage.as_strided(shape, strides, offset)
        return self._examples[key]
