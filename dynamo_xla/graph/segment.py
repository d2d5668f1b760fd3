"""A run of ops that XLA executes as one program, compiled once per signature or bucket."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla import devices
from dynamo_xla.compat import dynamo, dynamo_messages, symints
from dynamo_xla.compiling.memory_cache import ExecutableCache
from dynamo_xla.compiling.source import Source
from dynamo_xla.dtypes import name_of
from dynamo_xla.errors import LoweringError, warn_once
from dynamo_xla.executable import DataError, Description, Executable, Output, Signature
from dynamo_xla.graph import events
from dynamo_xla.graph.bucketing import Bucketing, BucketSizes, PaddedSize
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.fingerprint import fingerprint
from dynamo_xla.graph.history import History
from dynamo_xla.graph.inputs import Input
from dynamo_xla.graph.padded_call import PaddedCall, Shapes
from dynamo_xla.graph.placement import Placement
from dynamo_xla.layout import Layout, dense_strides, memory_order
from dynamo_xla.lowering import nodes, support, symbolic
from dynamo_xla.lowering.padding.analysis import StaticReason
from dynamo_xla.lowering.program import Program
from dynamo_xla.lowering.targets import target_for
from dynamo_xla.runtime.launcher import Launcher

_FORKED = FallbackReason(
    Cause.FALLBACK,
    "compiled code runs in eager in this forked child, because XLA's threads do not survive a fork",
    "Start workers with the 'spawn' method to run XLA in them.",
    None,
    "forked child",
)
_REMEMBERED_CALLS = 256


class Call(NamedTuple):
    """A segment's arguments as the caller has them."""

    tensors: Sequence[Tensor]
    scalars: Sequence[Any]
    static: Sequence[Any]
    padded: PaddedCall | None = None


@dataclasses.dataclass(eq=False)
class Segment:
    """A graph that is one XLA execution, with its executables.

    It follows `lowering.program.Program`.
    """

    graph: Graph
    tensor_count: int
    scalar_count: int
    updated: tuple[int, ...]
    #: Tensors whose sizes and strides no guard of Dynamo's fixes.
    varying: tuple[int, ...]
    placement: Placement
    history: History
    name: str
    cause: Cause
    ended_by: FallbackReason | None = None
    #: Tells this piece of the function from its others, across Dynamo's recompiles.
    place: Hashable = None
    failed_guard: str | None = None
    #: Without them, every size gets an executable of its own.
    bucket_sizes: BucketSizes | None = None

    def __post_init__(self) -> None:
        self._launchers, self._precision = ExecutableCache(), self.placement.target.precision
        self._unpadded: deque[str] = deque(maxlen=_REMEMBERED_CALLS)
        self._padded_calls: dict[Hashable, PaddedCall | None] = {}
        self._placeholders = self.graph.find_nodes(op="placeholder")
        self._results: list[Node] = list(self.graph.output_node().args[0])  # type: ignore[arg-type]
        self.input_count, self.output_count = len(self._placeholders), len(self._results)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.graph)

    def run(
        self, tensors: list[Tensor], scalars: list[Any], static: list[Any], seeds: Any
    ) -> list[Tensor]:
        if devices.forked:
            events.record_fallback(_FORKED)
            return self.run_in_eager(tensors, scalars, static)
        key: Hashable = None
        if self.varying or static:
            varying = [tensors[index] for index in self.varying]
            key = (*[(t.shape, t.stride(), t.is_conj(), t.is_neg()) for t in varying], *static)
        if self._precision:  # Dynamo guards on only one of the switches
            key = key, self._precision()
        launcher = self._launchers.hit(key)
        if launcher is None and (call := self._padded_call(key, tensors, static)):
            key = (call.key, self._precision()) if self._precision else call.key
            launcher = self._launchers.hit(key)
            try:
                launcher = launcher or self._fill(key, Call(tensors, scalars, static, call))
            except LoweringError as error:
                return self._run_unpadded(error, tensors, scalars, static, seeds)
            padded, all_scalars = call.inputs(tensors), [*scalars, *call.true_sizes]
            if events.executing:
                events.executing(self, launcher.executable, Call(tensors, scalars, static, call))
            results = self._launch(launcher, padded, all_scalars, seeds)
            call.write_back(tensors, padded, self.updated)
            return call.outputs(results)
        launcher = launcher or self._fill(key, Call(tensors, scalars, static))
        if events.executing:
            events.executing(self, launcher.executable, Call(tensors, scalars, static))
        return self._launch(launcher, tensors, scalars, seeds)

    def _run_unpadded(self, error: LoweringError, *arguments: Any) -> list[Tensor]:
        """Compile for exact shapes from now on. If that fails too, padding was not the cause."""
        assert self._bucketing is not None
        cause = str(error).partition("\n")[0]
        self._bucketing.give_up(StaticReason(f"padding failed ({cause})"))
        self._padded_calls.clear()
        results = self.run(*arguments)
        events.padding_failed(error)
        warn_once(
            ("padding failed", self.name),
            f"{self.name} is compiled for each exact shape, because it could not be padded. The "
            f"results are the same. Please report this: {error}",
        )
        return results

    def _launch(self, launcher: Launcher, tensors: Any, scalars: Any, seeds: Any) -> list[Tensor]:
        if not dynamo.is_profiling():
            return launcher(tensors, scalars, seeds)
        with dynamo.record_function(f"xla::{self.name}"):
            return launcher(tensors, scalars, seeds)

    @functools.cached_property
    def _bucketing(self) -> Bucketing | None:
        if self.bucket_sizes is None or not any(
            symbolic.shape_symbols(nodes.example(node)) for node in self.graph.nodes
        ):
            return None
        counts = self.tensor_count, self.scalar_count
        return Bucketing(self.graph, counts, self.updated, self.bucket_sizes)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        inputs, outputs = nodes.example([self._placeholders, self._results[len(self.updated) :]])
        return Shapes(
            inputs, self.varying, inputs[self.tensor_count + self.scalar_count :], outputs
        )

    def _padded_call(self, key: Hashable, tensors: Any, static: Any) -> PaddedCall | None:
        bucketing = self._bucketing
        if bucketing is None or (self.history.limit is None and bucketing.should_specialize(key)):
            return None
        if self.history.limit is not None and self._shapes_here(tensors) in self.history.exact:
            return None  # its bucket would count as one executable more
        call = self._padded_calls.get(key)
        if call is None and (choice := bucketing.choice(tensors, static)):
            if len(self._padded_calls) >= _REMEMBERED_CALLS:
                self._padded_calls.clear()
            call = self._padded_calls[key] = PaddedCall(self._shapes, choice, tensors, static)
        return call

    def _shapes_here(self, tensors: Sequence[Tensor]) -> Hashable:
        return self.place, *(tensor.shape for tensor in tensors)

    def padded_sizes(self, call: Call) -> list[PaddedSize]:
        choice = call.padded.choice if call.padded else None
        return self._bucketing.report(call.tensors, call.static, choice) if self._bucketing else []

    def _fill(self, key: Hashable, call: Call) -> Launcher:
        def build() -> Launcher:
            launcher = self.placement.launcher(self.source(call))
            launcher.explain = self.as_eager_error
            self._record_compile(call, launcher.executable)
            return launcher

        return self._launchers.fill(key, build)

    @property
    def as_eager_error(self) -> Callable[[DataError], Exception]:
        return functools.partial(_as_eager_error, self.graph)  # holds no reference to the segment

    def _record_compile(self, call: Call, executable: Executable) -> None:
        """Note what has changed since the last compile. Raises past `max_different_graphs`."""
        values = [*map(Layout.of, call.tensors), *[None] * self.scalar_count, *call.static]
        inputs = {
            name: value
            for index, value in enumerate(values)
            if not dynamo_messages.is_size(name := self.input(index).name)
            if nodes.INPUT in self._meta(index)
        }
        guard, sizes = None if self._launchers else self.failed_guard, self.padded_sizes(call)
        variant = self.place, executable.description.program
        is_new = not self.history.has_seen(variant)
        counts = is_new and self.cause is not Cause.BACKWARD
        change = self.history.record(self.place, variant, inputs, guard, counts)
        if self.history.limit is not None and call.padded is None:
            self.history.exact.add(self._shapes_here(call.tensors))
        unpadded = "; ".join(str(size) for size in sizes if size.static_reason)
        if not sizes or unpadded not in self._unpadded:  # new buckets are no cause for concern
            self._unpadded.append(unpadded)
            self.history.warn_of_many(self.place, unpadded)
        if is_new:
            events.compiled(self, executable, change, sizes)

    def _meta(self, index: int) -> dict[str, Any]:
        return self._placeholders[index].meta

    def input(self, index: int) -> Input:
        return self._meta(index).get(nodes.INPUT) or Input(self._placeholders[index].name)

    def source(self, call: Call, *, kernels: bool = True) -> Source:
        tensors, scalars, static, padded = call
        layouts, bucket = tuple(map(Layout.of, tensors)), padded.choice.bucket if padded else None
        if padded:
            layouts = tuple(padded.enlarged.get(*pair) for pair in enumerate(layouts))
            scalars, static = [*scalars, *padded.true_sizes], padded.static
        seeds = len(support.random_ops(self.graph))
        weights = frozenset(i for i in range(len(tensors)) if self.input(i).is_weight)
        target = self.placement.target if kernels else target_for(self.placement.platform)
        follows = self.placement.chains_failures and bool(self.updated)
        signature = Signature(
            *(layouts, tuple(map(type, scalars)), self.updated, seeds, weights),
            follows_failure=follows,
            is_narrow=not target.has_float64,
        )
        examples = [nodes.example(node) for node in self._results[len(self.updated) :]]
        traced = [_traced_layout(example) for example in examples]
        gaps = {} if padded else self._shapes.inherited_strides(tensors)
        partitioned = self.placement.partitioned
        program = Program(
            self.graph,
            layouts,
            static,
            self.updated,
            traced,
            target,
            partitioned,
            bucket=bucket,
            follows_failure=follows,
        )

        def function(*arrays: jax.Array) -> tuple[Sequence[jax.Array], Description]:
            results = program(*arrays)
            outputs = [
                Output(
                    name_of(example.dtype),
                    shape,
                    _strides(example, shape, {**results.sizes, **gaps}),
                    str(example.device),
                )
                for example, shape in zip(examples, results.output_shapes, strict=True)
            ]
            # Counted past the inputs, so that a graph with symbolic sizes gives the same program.
            checks = [(c.error, c.message, c.node - self.input_count) for c in results.checks]
            if checks and signature.is_narrow:
                failure = jnp.clip(results.arrays[-1], -(2**31), 2**31 - 1).astype(jnp.int32)
                return [*results.arrays[:-1], failure], Description(outputs, checks)
            return results.arrays, Description(outputs, checks)

        def identity() -> object | None:
            if support.runs_users_code(self.graph):
                return None
            return (
                self.fingerprint,
                target.name,
                static,
                bucket and [(str(expr), bucket.extents[expr]) for expr in bucket.passed],
                [(layout.order, layout.expanded) for layout in traced],
                gaps,
                [str(e.device) for e in examples],
                torch.get_default_dtype(),
            )

        names = tuple(self.input(index).name for index in range(len(tensors)))
        source = Source(self.name, signature, function, identity, names, self.history.executables)
        return self.placement.placed(source)

    def run_in_eager(self, tensors: Sequence[Tensor], scalars: Any, static: Any) -> list[Tensor]:
        values = self.eager_values([*tensors, *scalars, *static])
        results = [values[node] for node in self._results]
        for index, new in zip(self.updated, results, strict=False):
            tensors[index].data.copy_(new)
        return results[len(self.updated) :]

    def eager_values(self, inputs: Sequence[Any]) -> dict[Node, Any]:
        """The value of every node, computed by torch's own kernels."""
        interpreter = nodes.GraphInterpreter(self.graph)
        interpreter.run(*inputs)
        return interpreter.env


def _as_eager_error(graph: Graph, error: DataError) -> Exception:
    node = list(graph.nodes)[len(graph.find_nodes(op="placeholder")) + error.check[2]]
    return error.as_eager_error(nodes.op_name(node), nodes.line_of(node))


def _hinted(sizes: Sequence[Any]) -> list[int]:
    return [symints.size_hint(size) for size in sizes]


def _traced_layout(example: Tensor) -> Layout:
    return Layout.strided(example.dtype, _hinted(example.shape), _hinted(example.stride()))


def _strides(example: Tensor, shape: Sequence[int], sizes: Mapping[Any, Any]) -> tuple[int, ...]:
    strides = example.stride()
    exprs = [symints.symbolic_expr(s) for s in strides if isinstance(s, torch.SymInt)]
    if all(symbolic.can_evaluate(expr, sizes) for expr in exprs):
        return tuple(symbolic.size_value(stride, sizes) for stride in strides)
    return dense_strides(shape, memory_order(_hinted(strides), _hinted(example.shape)))
