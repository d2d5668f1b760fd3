"""Option `freeze`: work that depends only on weights is done once, in torch, and kept."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dynamo_xla.compat import dynamo, modes, node_meta, operators
from dynamo_xla.graph.inputs import Input
from dynamo_xla.lowering import nodes, support
from dynamo_xla.lowering.passes import folding
from dynamo_xla.runtime import staleness
from dynamo_xla.runtime.memory import writeback

Boxed = Callable[[list[Any]], Any]


def compile_frozen(module: GraphModule, compile_graph: Callable[[GraphModule], Boxed]) -> Boxed:
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    weights = {
        node
        for node in placeholders
        if nodes.is_weight(node)
        and isinstance(nodes.example(node), Tensor)
        and not any(operators.is_mutable(user.target) for user in node.users)
    }
    folding.fold_batch_norms(graph, _foldable(graph, weights))
    foldable = _foldable(graph, weights)
    # A view costs nothing in the graph, and would keep its weight alive.
    kept = [node for node in graph.nodes if node in foldable and _is_worth_keeping(node, foldable)]
    recipes = [_Recipe(node, placeholders) for node in kept]
    for node in kept:
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            stand_in = graph.placeholder(f"frozen_{node.name}")
        stand_in.meta = {
            node_meta.EXAMPLE: node.meta[node_meta.EXAMPLE],
            nodes.INPUT: Input(stand_in.name, is_weight=True),
        }
        node.replace_all_uses_with(stand_in)
    nodes.remove_unused(graph, foldable.__contains__)
    run = compile_graph(module)
    return dynamo.boxed_function(_Frozen(recipes, run)) if recipes else run


def _foldable(graph: Graph, weights: set[Node]) -> set[Node]:
    found = set(weights)
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "call_function" and inputs and found.issuperset(inputs) and _is_pure(node):
            results = nodes.tensors_in(nodes.example(node))
            grows = _bytes(node) > _bytes(inputs) and not folding.is_derived(node)
            if results and not grows and all(isinstance(t.numel(), int) for t in results):
                found.add(node)
    return found


def _bytes(values: Any) -> Any:
    return sum(t.numel() * t.itemsize for t in nodes.tensors_in(nodes.example(values)))


def _is_pure(node: Node) -> bool:
    if nodes.is_getitem(node) or folding.is_derived(node):
        return True
    return (
        getattr(node.target, "namespace", None) == "aten"
        and not operators.is_mutable(node.target)
        and not support.draws_random_numbers(node)
        and not node.meta.get(node_meta.DATA_DEPENDENT_SIZES)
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
        self._graph = Graph()
        self._graph.output(self._copy(result, placeholders, {}))
        # Names differ between the graphs for different input shapes; these positions do not.
        order = {node: index for index, node in enumerate(self._graph.nodes)}
        self._key = repr(
            [
                (
                    nodes.op_name(node),
                    torch.fx.map_arg((node.args, node.kwargs), lambda n: [order[n]]),
                )
                if node.op != "placeholder"
                else nodes.example(node).shape
                for node in order
            ]
        )

    def _copy(self, node: Node, placeholders: Sequence[Node], done: dict[Node, Node]) -> Node:
        if node not in done:
            if node.op == "placeholder":
                self.sources.append(placeholders.index(node))
            done[node] = self._graph.node_copy(node, lambda n: self._copy(n, placeholders, done))
        return done[node]

    def result(self, args: Sequence[Any]) -> Tensor:
        """The frozen tensor.

        It is cached on its first source, so the graphs for all shapes share one copy.
        """
        sources = [args[index] for index in self.sources]
        copies, stamps = staleness.copies_of(sources[0]), [*map(staleness.stamp, sources)]
        key = self._key, sources[0].storage_offset(), sources[0].stride()
        if copies.get(key, (None,))[0] != stamps:
            copies.pop(key, None)
            with modes.plain_torch():
                copies[key] = stamps, self._compute(sources)
        return copies[key][1]

    def _compute(self, sources: Sequence[Tensor]) -> Tensor:
        value = nodes.GraphInterpreter(self._graph).run(*(source.detach() for source in sources))
        like = self._example
        result = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        return result.copy_(value)


class _Frozen:
    def __init__(self, recipes: Sequence[_Recipe], run: Boxed) -> None:
        self._recipes, self._run = recipes, run
        self._sources = sorted({index for recipe in recipes for index in recipe.sources})
        #: The last call's stamps and frozen tensors. The weights own those, not this graph.
        self._latest: tuple[list[Any], list[weakref.ref[Tensor]]] = [], []
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        writeback.sync_to_host()
        stamps = [staleness.stamp(args[index]) for index in self._sources]
        known, references = self._latest
        frozen = [reference() for reference in references]
        if stamps != known or any(tensor is None for tensor in frozen):
            with self._lock:
                results = [recipe.result(args) for recipe in self._recipes]
                self._latest, frozen = (stamps, [weakref.ref(t) for t in results]), [*results]
        args += frozen
        return self._run(args)
