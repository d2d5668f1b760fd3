"""Option `freeze`: work that depends only on weights is done once, in torch, and kept."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dynamo_xla.compat import dynamo, modes, operators
from dynamo_xla.graph.inputs import Input
from dynamo_xla.lowering import nodes, support
from dynamo_xla.lowering.passes import repacking
from dynamo_xla.runtime import staleness

Boxed = Callable[[list[Any]], Any]


def compile_frozen(module: GraphModule, compile_graph: Callable[[GraphModule], Boxed]) -> Boxed:
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    weights = {
        node
        for node in placeholders
        if getattr(node.meta.get("input"), "is_weight", False)
        and isinstance(nodes.example(node), Tensor)
        and not any(operators.is_mutable(user.target) for user in node.users)
    }
    repacking.repack(graph, _foldable(graph, weights))
    foldable = _foldable(graph, weights)
    # A view costs nothing in the graph, and would keep its weight alive.
    kept = [node for node in graph.nodes if node in foldable and _is_worth_keeping(node, foldable)]
    recipes = [_Recipe(node, placeholders) for node in kept]
    for node in kept:
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            stand_in = graph.placeholder(f"frozen_{node.name}")
        stand_in.meta = {"val": node.meta["val"], "input": Input(stand_in.name, is_weight=True)}
        node.replace_all_uses_with(stand_in)
    for node in reversed(graph.nodes):
        if node in foldable and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    run = compile_graph(module)
    return dynamo.boxed_function(_Frozen(recipes, run)) if recipes else run


def _foldable(graph: Graph, weights: set[Node]) -> set[Node]:
    found = set(weights)
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "call_function" and inputs and found.issuperset(inputs) and _is_pure(node):
            size = sum(t.numel() for t in nodes.tensors_in(nodes.example(inputs)))
            results = nodes.tensors_in(nodes.example(node))
            grows = sum(t.numel() for t in results) > size and not repacking.is_repack(node)
            if results and not grows and all(isinstance(t.numel(), int) for t in results):
                found.add(node)
    return found


def _is_pure(node: Node) -> bool:
    if nodes.is_getitem(node) or repacking.is_repack(node):
        return True
    return (
        getattr(node.target, "namespace", None) == "aten"
        and not operators.is_mutable(node.target)
        and not support.draws_random_numbers(node)
        and not node.meta.get("unbacked_bindings")
        # An output must be the caller's own memory.
        and not _reaches_output(node)
    )


def _reaches_output(node: Node) -> bool:
    return any(
        user.op == "output"
        or ((nodes.is_view(user) or nodes.is_getitem(user)) and _reaches_output(user))
        for user in node.users
    )


def _is_worth_keeping(node: Node, foldable: set[Node]) -> bool:
    def is_needed(value: Node) -> bool:
        return any(u not in foldable or (nodes.is_view(u) and is_needed(u)) for u in value.users)

    is_tensor = isinstance(nodes.example(node), Tensor)
    return is_tensor and node.op != "placeholder" and not nodes.is_view(node) and is_needed(node)


class _Recipe:
    """How one frozen tensor is made from the graph's inputs."""

    def __init__(self, result: Node, placeholders: Sequence[Node]) -> None:
        self.sources: list[int] = []
        self._example = nodes.example(result)
        self._steps: list[tuple[Any, Any, Any]] = []
        self._add(result, placeholders, {})
        self._key = repr([(getattr(t, "__name__", None), *rest) for t, *rest in self._steps])

    def _add(self, node: Node, placeholders: Sequence[Node], done: dict[Node, Any]) -> Any:
        if node not in done:
            if node.op == "placeholder":
                self._steps.append((None, len(self.sources), tuple(nodes.example(node).shape)))
                self.sources.append(placeholders.index(node))
            else:
                arguments = torch.fx.map_arg(
                    (node.args, node.kwargs), lambda n: self._add(n, placeholders, done)
                )
                self._steps.append((node.target, *arguments))
            done[node] = _Step(len(self._steps) - 1)
        return done[node]

    def result(self, args: Sequence[Any]) -> Tensor:
        """Kept with the first source, so that the graphs for all input shapes share one copy."""
        sources = [args[index] for index in self.sources]
        copies, stamps = staleness.copies_of(sources[0]), [*map(staleness.stamp, sources)]
        key = self._key, sources[0].storage_offset(), sources[0].stride()
        if copies.get(key, (None,))[0] != stamps:
            copies.pop(key, None)
            with modes.plain_torch():
                copies[key] = stamps, self._compute(sources)
        return copies[key][1]

    def _compute(self, sources: Sequence[Tensor]) -> Tensor:
        values: list[Any] = []
        for target, args, kwargs in self._steps:
            if target is None:
                values.append(sources[args].detach())
                continue
            args, kwargs = torch.fx.node.map_aggregate(
                (args, kwargs), lambda x: values[x.index] if isinstance(x, _Step) else x
            )
            values.append(target(*args, **kwargs))
        like = self._example
        result = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        return result.copy_(values[-1])


class _Step:
    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"%{self.index}"


class _Frozen:
    def __init__(self, recipes: Sequence[_Recipe], run: Boxed) -> None:
        self._recipes, self._run = recipes, run
        self._sources = sorted({index for recipe in recipes for index in recipe.sources})
        #: The last call's stamps and frozen tensors. The weights own those, not this graph.
        self._latest: tuple[list[Any], list[weakref.ref[Tensor]]] = [], []
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        stamps = [staleness.stamp(args[index]) for index in self._sources]
        known, references = self._latest
        frozen = [reference() for reference in references]
        if stamps != known or any(tensor is None for tensor in frozen):
            with self._lock:
                results = [recipe.result(args) for recipe in self._recipes]
                self._latest, frozen = (stamps, [weakref.ref(t) for t in results]), [*results]
        args += frozen
        return self._run(args)
