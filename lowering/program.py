"""The calling convention that every executable follows.

In: the tensors, the run-time scalars, and a vector with a seed for each random op, if any.
Out: the updated inputs, the outputs, and `[code, value]` if the graph checks its data.
An updated input keeps its old value when a check fails.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch.fx import Graph, Node

from dynamo_xla.compat import jaxprs, narrowing
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.layout import Layout, inverse
from dynamo_xla.lowering import context, interpreter, row_writes, support
from dynamo_xla.lowering.ops import collectives, common
from dynamo_xla.lowering.padding.interpreter import Bucket
from dynamo_xla.lowering.target import Target


@dataclass(frozen=True)
class Results:
    arrays: Sequence[Array]
    checks: Sequence[context.Check]
    output_shapes: Sequence[tuple[int, ...]]
    #: Values of the graph's symbolic sizes, by sympy expression.
    sizes: Mapping[Any, Any]


@dataclass(frozen=True)
class Program:
    """A graph for one concrete signature, as a JAX function of dense arrays.

    The graph's placeholders are the tensors, the run-time scalars and the static numbers, in
    that order. It returns the new values of the `updated` tensors, then its outputs.
    """

    graph: Graph
    inputs: Sequence[Layout]
    static: Sequence[Any]
    updated: Sequence[int]
    #: Only their order and expanded dimensions count; the sizes may be those of another call.
    outputs: Sequence[Layout]
    target: Target
    partitioned: bool = False
    #: Failure codes count on from these.
    earlier_checks: Sequence[context.Check] = ()
    #: With this the inputs are padded, and true sizes follow the run-time scalars.
    bucket: Bucket | None = None
    exported: bool = False
    #: Whether the last argument is an earlier call's `[code, value]`, whose failure is this one's.
    follows_failure: bool = False

    def __call__(self, *arrays: Array) -> Results:
        if self.target.has_float64 or not self._can_do_without_float64(arrays):
            return self._in_any_types(arrays)
        found: list[Results] = []

        def run(*given: Array) -> Sequence[Array]:
            tensors = (
                x.astype(TO_NUMPY[own.dtype]) for x, own in zip(given, self.inputs, strict=False)
            )
            found.append(self._in_any_types([*tensors, *given[len(self.inputs) :]]))
            return found[0].arrays

        traced = narrowing.narrowed(jax.make_jaxpr(run)(*arrays), narrowing.FLOATS)
        return dataclasses.replace(found[0], arrays=tuple(jaxprs.as_function(traced)(*arrays)))

    def _can_do_without_float64(self, arrays: Sequence[Array]) -> bool:
        """Always true of a segment. A bundle has no fallback, and so may need float64."""
        ops = filter(support.is_tensor_op, self.graph.nodes)
        return not any(x.dtype in narrowing.FLOATS for x in arrays) and not any(
            map(self.target.refuses, ops)
        )

    def _in_any_types(self, arrays: Sequence[Array]) -> Results:
        writes = row_writes.candidates(self.graph, self.updated)
        traced: list[Results] = []

        def run_conditionally(ok: Array, *inputs: Array) -> Sequence[Array]:
            traced.append(self._run(inputs, dict.fromkeys(writes, ok)))
            return traced[0].arrays

        results = writes and row_writes.with_checks_first(
            run_conditionally, arrays, lambda: len(traced[0].checks) > len(self.earlier_checks)
        )
        return dataclasses.replace(traced[0], arrays=results) if results else self._run(arrays, {})

    def _run(self, arrays: Sequence[Array], conditions: dict[Node, Array]) -> Results:
        arrays, earlier = (arrays[:-1], arrays[-1]) if self.follows_failure else (arrays, None)
        random_ops = support.random_ops(self.graph)
        seeds = {node: arrays[-1][index] for index, node in enumerate(random_ops)}
        scalars = arrays[len(self.inputs) : len(arrays) - bool(seeds)]
        trace = context.Trace(self.graph, self.target, self.partitioned, seeds, conditions)
        trace.checks, trace.exported = [*self.earlier_checks], self.exported
        with context.tracing(trace):
            if earlier is not None:
                context.check(earlier[0] == 0, RuntimeError, "an earlier call has failed")
            tensors = [_logical(*pair) for pair in zip(arrays, self.inputs, strict=False)]
            results = self._results(tensors, scalars)
            failure = [] if trace.failure is None else [collectives.agreed_failure(trace.failure)]
            updates = [
                _stored(_unless_failed(new, tensors[index], *failure), self.inputs[index])
                for index, new in zip(self.updated, results, strict=False)
            ]
        outputs = results[len(self.updated) :]
        stored = [_stored(*pair) for pair in zip(outputs, self.outputs, strict=True)]
        shapes = [output.shape for output in outputs]
        return Results((*updates, *stored, *failure), trace.checks, shapes, trace.sizes)

    def _results(self, tensors: Sequence[Array], scalars: Sequence[Array]) -> Sequence[Array]:
        own = len(scalars) - len(self.bucket.passed) if self.bucket else len(scalars)
        inputs = [*tensors, *scalars[:own], *self.static]
        if self.bucket is None:
            return interpreter.run_graph(self.graph, inputs, top_level=True)
        return self.bucket.run(self.graph, inputs, scalars[own:])


def _logical(stored: Array, layout: Layout) -> Array:
    array = common.permuted(stored, inverse(layout.order))
    if layout.expanded:
        source, array = array, jnp.broadcast_to(array, layout.shape)
        context.note(array, common.EXPANDED_FROM, source)
    return _apply_lazy_bits(array, layout)


def _stored(array: Array, layout: Layout) -> Array:
    for dim in layout.expanded:
        array = lax.slice_in_dim(array, 0, 1, axis=dim)
    return lax.transpose(_apply_lazy_bits(array, layout), layout.order)


def _apply_lazy_bits(array: Array, layout: Layout) -> Array:
    if layout.dense and layout.conjugated:
        array = jnp.conj(array)
    return -array if layout.dense and layout.negated else array


def note_kept_on_failure(new: Array, old: Array) -> None:
    """Say that `new` equals `old` if one of the checks so far has failed, so it needs no select."""
    context.note(
        new, ("kept", id(old), id(context.current().failure)), (old, context.current().failure)
    )


def _unless_failed(new: Array, old: Array, failure: Array | None = None) -> Array:
    is_kept = context.noted(new, ("kept", id(old), id(failure)))
    if failure is None or is_kept or context.noted(new, context.CONDITIONAL):
        return new
    return jnp.where(failure[0] == 0, new, old)
