"""`torch.cond`, `while_loop`, `scan` and `map` as XLA control flow."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import GraphModule, Node

from dynamo_xla.compat import node_meta
from dynamo_xla.lowering import context, interpreter, nodes, support
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import lowers

higher_order = torch.ops.higher_order


def _refuses_changing_shapes(node: Node) -> str | None:
    if node.meta.get(node_meta.DATA_DEPENDENT_SIZES):
        return support.SHAPE_FROM_DATA
    if len(nodes.tensors_in(node.meta[node_meta.EXAMPLE])) != len(node.meta[node_meta.EXAMPLE]):
        return "it returns Python values"
    return None


def call_body(body: GraphModule, inputs: Sequence[Any], failure: Array, turn: Any = 0) -> Any:
    """Run a subgraph inside a JAX branch or loop. Returns its results and the failure so far."""
    trace = context.current()
    outer = trace.failure, trace.seed, trace.sizes
    trace.failure, trace.sizes = failure, dict(trace.sizes)
    if trace.seed is not None:
        trace.seed = context.mixed_seed(trace.seed, turn)
    try:
        return interpreter.run_graph(body.graph, inputs), trace.failure
    finally:
        trace.failure, trace.seed, trace.sizes = outer


def with_checks(run: Callable[[Array], tuple[Any, Array]]) -> Any:
    """Carry the failure code through `run`, and keep it if a body checks anything."""
    trace = context.current()
    before = len(trace.checks)
    results, failure = run(jnp.zeros(2, np.int64))
    if len(trace.checks) > before:
        context.merge_failure(failure)
    return results


@lowers(higher_order.cond, refuses=_refuses_changing_shapes)
def cond(predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any) -> Any:
    def branch(body: GraphModule) -> Callable[[Array], Any]:
        def run(failure: Array) -> Any:
            results, failure = call_body(body, operands, failure)
            return list(results), failure

        return run

    chosen = cast(predicate, np.bool_).reshape(())
    return with_checks(lambda ok: lax.cond(chosen, branch(if_true), branch(if_false), ok))


@lowers(higher_order.while_loop, refuses=_refuses_changing_shapes)
def while_loop(condition: GraphModule, body: GraphModule, carried: Any, extra: Any) -> Any:
    def with_verdict(values: Any, failure: Array, turn: Any) -> Any:
        verdict, failure = call_body(condition, [*values, *extra], failure, turn)
        go_on = cast(jax.tree.leaves(verdict)[0], np.bool_).reshape(()) & (failure[0] == 0)
        return go_on, list(values), failure, turn

    def step(state: Any) -> Any:
        _, values, failure, turn = state
        values, failure = call_body(body, [*values, *extra], failure, turn)
        return with_verdict(values, failure, turn + 1)

    def run(failure: Array) -> Any:
        start = with_verdict(carried, failure, jnp.int64(0))
        return lax.while_loop(lambda state: state[0], step, start)[1:3]

    return with_checks(run)


@lowers(higher_order.scan, refuses=_refuses_changing_shapes)
def scan(body: GraphModule, initial: Any, sequences: Any, extra: Any) -> Any:
    def step(state: Any, item: Any) -> Any:
        (carried, failure), (turn, slices) = state, item
        results, failure = call_body(body, [*carried, *slices, *extra], failure, turn)
        return (list(results[: len(initial)]), failure), list(results[len(initial) :])

    def run(failure: Array) -> Any:
        items = jnp.arange(sequences[0].shape[0]), list(sequences)
        (carried, failure), stacked = lax.scan(step, (list(initial), failure), items)
        return [*carried, *stacked], failure

    return with_checks(run)


@lowers(higher_order.map_impl, refuses=_refuses_changing_shapes)
def map_(body: GraphModule, sequences: Any, extra: Any) -> Any:
    return scan(body, [], sequences, extra)
