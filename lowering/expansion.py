"""Expanding one op into the graph of its decomposition.

Ops stay whole in the graph until they are lowered. So outputs keep eager's strides, errors name
the op that the user called, and an op that falls back runs eager's own kernel.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import modes, node_meta, operators, pytree, symints
from dynamo_xla.lowering import nodes, registry

aten = torch.ops.aten


class NotExpandable(Exception):
    """The decomposition does not cover these arguments."""


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype


class Recorder(modes.TorchDispatchMode):
    """Writes the ops that run under it into a functional graph.

    Unlike `make_fx` it patches nothing global, so other threads can keep running models.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}

    def placeholder(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bind(tensor, self.graph.placeholder(f"input_{len(self._nodes)}"))
        return tensor

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._nodes:
            constant = self.graph.create_node("get_attr", "constant")
            constant.meta[nodes.ATTRIBUTE] = value
            self._bind(value, constant)
        return self._nodes[id(value)][1]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        return (self.write if operators.is_mutable(op) else self.run)(op, args, kwargs)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        node_args, node_kwargs = pytree.tree_map(self.node_of, (args, kwargs))
        result = op(*args, **kwargs)
        target = aten.clone.default if op is aten.lift_fresh.default else op
        self._bind(result, self._call(target, node_args, node_kwargs))
        return result

    def write(self, op: Any, args: Any, kwargs: Any) -> Any:
        node_args, node_kwargs = pytree.tree_map(self.node_of, (args, kwargs))
        functional, written = operators.out_of_place(op), node_args[0]
        aliased = nodes.is_view(written) or any(
            nodes.is_view(node) and nodes.view_root(node) is written
            for _, node in self._nodes.values()
        )
        if functional is None or aliased or written.op == "placeholder":
            raise NotExpandable(f"its decomposition writes in place with {op}")
        self._bind(args[0], self._call(functional, node_args, node_kwargs))
        return args[0]

    def _call(self, op: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(op)
        node.args, node.kwargs = args, kwargs  # `call_function` would warn of symbolic numbers
        return node

    def _bind(self, value: Any, node: Node) -> None:
        node.meta[node_meta.EXAMPLE] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = value, node
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if item is not None:
                    self._bind(item, self.graph.call_function(operator.getitem, (node, index)))


def expand(op: Any, args: Any, kwargs: Any) -> Graph:
    """Trace an op's decomposition.

    The graph's inputs are the `TensorSpec` leaves of the arguments, in order.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))
    # `repr` tells 1 from 1.0 and True, and 0.0 from -0.0.
    return _expand(op, tuple(leaves), structure, repr(leaves), torch.get_default_dtype())


def plain_containers(value: Any) -> Any:
    """FX's immutable lists and dicts as ordinary ones."""
    if isinstance(value, list | tuple):
        return [plain_containers(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_containers(item) for key, item in value.items()}
    return value


def expand_symbolically(op: Any, args: Any, kwargs: Any) -> tuple[Graph, list[Any]]:
    """Trace an op's decomposition with symbolic sizes. Also returns the guards that it adds."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    sizes = symints.Sandbox()

    def described(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return TensorSpec(tuple(map(sizes.copy_of, leaf.shape)), leaf.dtype)
        return sizes.copy_of(leaf)

    described_leaves = [*map(described, leaves)]
    return _record(op, described_leaves, structure, sizes.tracing()), sizes.guards()


@functools.lru_cache(maxsize=512)
def _expand(op: Any, leaves: tuple[Any, ...], structure: Any, *_key: Any) -> Graph:
    return _record(op, leaves, structure, modes.fake_mode())


def _record(op: Any, leaves: Sequence[Any], structure: Any, faking: Any) -> Graph:
    decomposition = registry.decomposition_for(op)
    if decomposition is None:
        raise NotExpandable("it has no rule")
    recorder = Recorder()
    with modes.plain_torch(), faking:
        fakes = [
            recorder.placeholder(torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"))
            if isinstance(leaf, TensorSpec)
            else torch.device("cpu")
            if isinstance(leaf, torch.device)
            else leaf
            for leaf in leaves
        ]
        args, kwargs = pytree.tree_unflatten(fakes, structure)
        try:
            with recorder:
                result = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            # torch's decompositions decline the inputs that they do not cover by raising.
            first_line = str(error).partition("\n")[0]
            raise NotExpandable(f"its decomposition declines these inputs: {first_line}") from error
    if result is NotImplemented:
        raise NotExpandable("its decomposition declines these inputs")
    recorder.graph.output(pytree.tree_map(recorder.node_of, result))
    # An op with no result is a check.
    nodes.remove_unused(recorder.graph, lambda node: nodes.example(node) is not None)
    return recorder.graph
