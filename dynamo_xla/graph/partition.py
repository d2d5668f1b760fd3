"""Cutting an ATen graph into segments for XLA, and a host graph that runs them and the rest.

Views belong to neither side. A segment recomputes the ones that it reads, and the host replays
the ones that leave XLA on the tensor that owns their memory, so aliasing is eager's own.
Arithmetic on sizes always runs on the host.
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import operators, symints
from dynamo_xla.graph import events, fallback_reasons
from dynamo_xla.graph.fallback_reasons import FallbackReason
from dynamo_xla.graph.segment import Segment
from dynamo_xla.lowering import nodes, support, symbolic
from dynamo_xla.runtime.seeds import Seeds

aten = torch.ops.aten


class Piece(NamedTuple):
    """The first arguments of a `Segment`."""

    graph: Graph
    tensor_count: int
    scalar_count: int
    updated: tuple[int, ...]
    varying: tuple[int, ...]


SegmentMaker = Callable[[Piece, FallbackReason | None], Segment]
Refusal = Callable[[Node], str | None]


@dataclass
class Partition:
    host: Graph = field(default_factory=Graph)
    segments: list[Segment] = field(default_factory=list)
    fallbacks: list[FallbackReason] = field(default_factory=list)


def partition(
    graph: Graph, make_segment: SegmentMaker, *, guarded: bool, refuses: Refusal = lambda node: None
) -> Partition:
    """Cut a graph into segments and a host graph.

    `guarded` says that the graph's static inputs always have their traced sizes and strides.
    `refuses` says why the platform cannot run a node that has a rule.
    """
    return _Partitioner(graph, make_segment, guarded, refuses).run()


class _Partitioner:
    def __init__(
        self, graph: Graph, make_segment: SegmentMaker, guarded: bool, refuses: Refusal
    ) -> None:
        self.refuses = refuses
        self.graph, self.make_segment, self.guarded = graph, make_segment, guarded
        self.parts = Partition()
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.on_host: dict[Node, Node] = {}
        #: Host nodes that hold symbolic sizes, by sympy expression.
        self.sizes: dict[Any, Node] = {}
        #: The segment being collected: its nodes, and the new values of the inputs that it writes.
        self.members: dict[Node, None] = {}
        self.updates: dict[Node, Node] = {}
        self.floating: set[Node] = set()
        self.gpu: torch.device | None = None
        #: Each random op's place among the graph's draws, and the device of each draw.
        self.sites: dict[Hashable, int] = {}
        self.site_devices: list[torch.device] = []
        self.seeds: Node | None = None

    def run(self) -> Partition:
        for node in self.graph.nodes:
            if node.op == "output":
                self.close_segment(None)
                self.emit(node)
            elif node.op in ("placeholder", "get_attr"):
                self.emit(node)
            elif node not in self.on_host and node not in self.members:
                self.place(node)
        return self.parts

    def place(self, node: Node) -> None:
        if node.target is aten._assert_tensor_metadata.default:
            return
        if nodes.is_getitem(node) and nodes.source_of(node) in self.floating:
            self.floating.add(node)
        elif not support.is_tensor_op(node):
            self.place_plumbing(node)
        elif _writes_input(node) and not (support.types_refusal(node) or self.refuses(node)):
            self.keep_to_one_gpu(node)
            self.updates[nodes.source_of(node)] = node
            self.members[node] = None
        elif nodes.is_view(node) and (
            self.reads_host_storage(node) or not support.unsupported_reason(node)
        ):
            self.floating.add(node)
        elif refusal := self.refuses(node) or support.unsupported_reason(node):
            self.fall_back(node, fallback_reasons.from_refusal(node, refusal))
        else:
            self.keep_to_one_gpu(node)
            self.members.update(dict.fromkeys([node, *_items_of(node)]))

    def keep_to_one_gpu(self, node: Node) -> None:
        gpu = next((t.device for t in nodes.tensors_in(nodes.example(node)) if t.is_cuda), None)
        if gpu is not None and self.gpu not in (None, gpu):
            self.close_segment(None)
        self.gpu = gpu or self.gpu

    def place_plumbing(self, node: Node) -> None:
        example = nodes.example(node)
        if support.is_size_query(node) and self.needs_open_segment(node):
            if not isinstance(example, nodes.SYMBOLIC):
                self.on_host[node] = self.parts.host.call_function(operator.pos, (example,))
                return
            expr = symints.symbolic_expr(example)
            if symbolic.can_evaluate(expr, self.sizes):
                known = {e: held for e, held in self.sizes.items() if expr.has(e)}
                self.on_host[node] = self.parts.host.call_function(
                    _evaluator(expr, known), (*known.values(),)
                )
                return
        if self.needs_open_segment(node):
            self.close_segment(None)
        self.emit(node)

    def fall_back(self, node: Node, fallback: FallbackReason) -> None:
        # Any op that runs in eager may use the generator, so it cannot overtake a random op.
        keeps_order = self.updates or any(map(support.draws_random_numbers, self.members))
        if keeps_order or operators.is_mutable(node.target) or self.needs_open_segment(node):
            self.close_segment(fallback)
        self.parts.fallbacks.append(fallback)
        self.parts.host.call_function(_announcer(fallback))
        self.emit(node)

    def reads_host_storage(self, node: Node) -> bool:
        """Whether an op applies strides to memory that XLA did not lay out.

        Only torch can run it.
        """
        return node.target is aten.as_strided.default and nodes.view_root(node) not in self.members

    def needs_open_segment(self, node: Node) -> bool:
        return any(self.owner(arg) in self.members for arg in node.all_input_nodes)

    def owner(self, node: Node) -> Node:
        while node in self.floating:
            node = nodes.source_of(node)
        return node

    def host_value(self, node: Node) -> Node:
        return self.on_host[node] if node in self.on_host else self.emit(node)

    def emit(self, node: Node) -> Node:
        for arg in node.all_input_nodes:
            self.host_value(arg)
        copy = self.on_host[node] = self.parts.host.node_copy(node, self.on_host.__getitem__)
        if isinstance(example := nodes.example(node), torch.SymInt):
            self.sizes.setdefault(symints.symbolic_expr(example), copy)
        return copy

    def close_segment(self, ended_by: FallbackReason | None) -> None:
        if not self.members:
            return
        body, inputs = self.collect()
        tensors = [node for node in inputs if isinstance(nodes.example(node), torch.Tensor)]
        numbers = [node for node in inputs if nodes.is_number(node)]
        shaping = set().union(*(symbolic.shape_symbols(nodes.example(n)) for n in body + tensors))
        scalars = [n for n in numbers if _is_runtime(n, shaping, self.members.keys() | set(body))]
        static = [node for node in numbers if node not in scalars]
        # Sizes that shape an intermediate, but that no input's shape shows.
        shown = {
            symints.symbolic_expr(size)
            for node in tensors
            for size in nodes.example(node).shape
            if isinstance(size, torch.SymInt)
        }
        hidden = [self.sizes[s] for s in sorted(shaping - shown, key=str) if s in self.sizes]
        outputs = [node for node in self.members if self.leaves_segment(node)]
        graph = self.extract(body, tensors + scalars + static + hidden, inputs, outputs)
        updated = tuple(index for index, node in enumerate(tensors) if node in self.updates)
        varying = tuple(index for index, node in enumerate(tensors) if self.varies(node))
        segment = self.make_segment(
            Piece(graph, len(tensors), len(scalars), updated, varying), ended_by
        )
        self.parts.segments.append(segment)

        groups = [[self.host_value(node) for node in group] for group in (tensors, scalars, static)]
        groups[2] += hidden
        call = self.parts.host.call_function(_named(segment.run), (*groups, self.seeds_for(body)))
        for index, node in enumerate(outputs):
            self.on_host[node] = self.parts.host.call_function(operator.getitem, (call, index))
        for target, write in self.updates.items():
            self.on_host[write] = self.on_host[target]
        self.members, self.updates = {}, {}

    def seeds_for(self, body: list[Node]) -> Node | None:
        """Emit the host node that draws the seeds of a segment's random ops."""
        sites = tuple(map(self.site_of, filter(support.draws_random_numbers, body)))
        if not sites:
            return None
        self.seeds = self.seeds or self.parts.host.call_function(_seed_maker(self.site_devices))
        return self.parts.host.call_method("of", (self.seeds, sites))

    def site_of(self, node: Node) -> int:
        key = node.meta.get(nodes.RANDOM_SITE, node)
        if key not in self.sites:
            self.sites[key] = len(self.sites)
            self.site_devices.append(nodes.tensors_in(nodes.example(node))[0].device)
        return self.sites[key]

    def collect(self) -> tuple[list[Node], list[Node]]:
        """The open segment with the views that it reads, and the values that it needs."""
        body, inputs, pending = set(self.members), set(), list(self.members)
        while pending:
            for arg in pending.pop().all_input_nodes:
                if arg in body:
                    continue
                if arg in self.floating and not self.stays_on_host(arg):
                    body.add(arg)
                    pending.append(arg)
                else:
                    inputs.add(arg)
        return sorted(body, key=self.order.__getitem__), sorted(inputs, key=self.order.__getitem__)

    def stays_on_host(self, view: Node) -> bool:
        root = self.owner(view)
        if root in self.members:
            return False
        takes_root = not any(map(support.tensor_refusal, nodes.tensors_in(nodes.example(root))))
        return self.reads_host_storage(view) or not takes_root

    def leaves_segment(self, node: Node) -> bool:
        is_tensor = isinstance(nodes.example(node), torch.Tensor)
        return is_tensor and not _writes_input(node) and self.is_read_outside(node)

    def is_read_outside(self, node: Node) -> bool:
        return any(
            self.is_read_outside(user)
            if user in self.floating
            else user not in self.members
            and user not in self.on_host
            and user.target is not aten._assert_tensor_metadata.default
            for user in node.users
        )

    def varies(self, node: Node) -> bool:
        if node.op == "get_attr":
            return False
        example = nodes.example(node)
        symbolic_sizes = any(
            isinstance(s, torch.SymInt) for s in (*example.shape, *example.stride())
        )
        return symbolic_sizes or not (self.guarded and node.op == "placeholder")

    def extract(
        self, body: list[Node], parameters: list[Node], inputs: list[Node], outputs: list[Node]
    ) -> Graph:
        graph, copies = Graph(), {}
        for node in parameters:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in inputs:
            if node not in copies:  # the body of a branch or a loop
                copies[node] = graph.create_node("get_attr", node.name)
                copies[node].meta[nodes.ATTRIBUTE] = nodes.attribute(node)
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if _writes_input(node):
                copies[node].target = aten.copy.default
        written = [self.updates[node] for node in parameters if node in self.updates]
        graph.output([copies[node] for node in written + outputs])
        return graph


def _writes_input(node: Node) -> bool:
    return node.target is aten.copy_.default and nodes.source_of(node).op == "placeholder"


def _items_of(node: Node) -> Iterable[Node]:
    for user in filter(nodes.is_getitem, node.users):
        yield user
        yield from _items_of(user)


def _is_runtime(number: Node, shaping: set[Any], segment: set[Node]) -> bool:
    """Whether a number is a run-time input.

    One that decides no shape never becomes part of a cache key.
    """
    decided_by_shapes = symbolic.symbols_of(nodes.example(number)) <= shaping
    return (number.meta.get(nodes.RUNTIME) or not decided_by_shapes) and all(
        support.accepts_runtime_scalar(user, number) for user in number.users if user in segment
    )


def _named(run: Callable[..., Any]) -> Callable[..., Any]:
    def xla_segment(tensors: Any, scalars: Any, static: Any, seeds: Any) -> Any:
        return run(tensors, scalars, static, seeds)

    return xla_segment


def _seed_maker(devices: list[torch.device]) -> Callable[[], Seeds]:
    def new_seeds() -> Seeds:
        return Seeds(devices)

    return new_seeds


def _announcer(fallback: FallbackReason) -> Callable[[], None]:
    def count_fallback() -> None:
        events.record_fallback(fallback)

    return count_fallback


def _evaluator(expr: Any, known: Iterable[Any]) -> Callable[..., int]:
    exprs = list(known)

    def evaluate_size(*values: int) -> int:
        return symbolic.evaluate(expr, dict(zip(exprs, values, strict=True)))

    return evaluate_size
