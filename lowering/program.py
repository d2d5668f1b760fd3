"""The calling convention that every executable follows.

In: the tensors, the run-time scalars, and a seed if the graph draws random numbers.
Out: the updated inputs, the outputs, and `[code, value]` if the graph checks its data.
An updated input keeps its old value when a check fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from torch.fx import Graph, Node

from dynamo_xla.layout import Layout, inverse
from dynamo_xla.lowering import context, interpreter, row_writes
from dynamo_xla.lowering.ops import collectives


@dataclass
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
    random: bool
    platform: str
    partitioned: bool = False
    checks: list[context.Check] = field(default_factory=list)
    sizes: dict[Any, Any] = field(default_factory=dict)
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        results = None
        if writes := row_writes.candidates(self.graph, self.updated):
            results = row_writes.with_checks_first(
                lambda ok, *inputs: self._run(inputs, dict.fromkeys(writes, ok)),
                arrays,
                lambda: bool(self.checks),
            )
        return results or self._run(arrays, {})

    def _run(self, arrays: Sequence[Array], conditions: dict[Node, Array]) -> Sequence[Array]:
        seed = arrays[-1] if self.random else None
        scalars = arrays[len(self.inputs) : len(arrays) - self.random]
        with context.tracing(
            context.Trace(self.graph, self.platform, self.partitioned, seed, conditions)
        ) as trace:
            tensors = [_logical(*pair) for pair in zip(arrays, self.inputs, strict=False)]
            inputs = [*tensors, *scalars, *self.static]
            results = interpreter.run_graph(self.graph, inputs, top_level=True)
            if trace.failure is not None:
                trace.failure = collectives.agreed_failure(trace.failure)
            updates = [
                _stored(_unless_failed(new, tensors[index]), self.inputs[index])
                for index, new in zip(self.updated, results, strict=False)
            ]
        outputs = results[len(self.updated) :]
        self.checks, self.sizes = trace.checks, trace.sizes
        self.output_shapes = [output.shape for output in outputs]
        outputs = [_stored(*pair) for pair in zip(outputs, self.outputs, strict=True)]
        return (*updates, *outputs, *([] if trace.failure is None else [trace.failure]))


def _logical(stored: Array, layout: Layout) -> Array:
    array = lax.transpose(stored, inverse(layout.order))
    if layout.expanded:
        array = jnp.broadcast_to(array, layout.shape)
    elif layout.order == (1, 0):
        context.note(array, "transpose of", stored)
    return _apply_lazy_bits(array, layout)


def _stored(array: Array, layout: Layout) -> Array:
    for dim in layout.expanded:
        array = lax.slice_in_dim(array, 0, 1, axis=dim)
    return lax.transpose(_apply_lazy_bits(array, layout), layout.order)


def _apply_lazy_bits(array: Array, layout: Layout) -> Array:
    if layout.dense and layout.conjugated:
        array = jnp.conj(array)
    return -array if layout.dense and layout.negated else array


def _unless_failed(new: Array, old: Array) -> Array:
    failure = context.current().failure
    if failure is None or context.noted(new, "conditional"):
        return new
    return jnp.where(failure[0] == 0, new, old)
