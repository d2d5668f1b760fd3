"""Tracing without Dynamo, for callers that know their inputs and need no guards.

It is several times quicker. Python runs once, and any tensor that it reaches counts as a weight.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx import Graph

from dynamo_xla import waiting
from dynamo_xla.compat import dynamo, modes, node_meta, operators, pytree
from dynamo_xla.compiling.source import Source
from dynamo_xla.dtypes import name_of
from dynamo_xla.executable import Description, Output, Signature
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.graph.fingerprint import fingerprint
from dynamo_xla.graph.inputs import Input
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import expansion, nodes, support
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes import normalise
from dynamo_xla.lowering.program import Program
from dynamo_xla.lowering.target import Target


@dataclass(frozen=True)
class Recording:
    #: It takes the inputs and then the weights, and returns a flat list of tensors.
    graph: Graph
    weights: Sequence[Tensor]

    def source(self, name: str, target: Target, donated: int) -> Source:
        """The recording as one program of contiguous arrays.

        Its first `donated` results take over the memory of its first inputs, even if a check fails.
        """
        examples = nodes.example(
            [self.graph.find_nodes(op="placeholder"), self.graph.output_node().args[0]]
        )
        inputs, outputs = ([Layout.contiguous(x.dtype, x.shape) for x in each] for each in examples)
        program = Program(self.graph, inputs, (), (), outputs, target)

        def function(*arrays: jax.Array) -> tuple[Sequence[jax.Array], Description]:
            results = program(*arrays)
            described = [Output.contiguous(name_of(x.dtype), x.shape) for x in outputs[donated:]]
            checks = [(check.error, check.message, check.node) for check in results.checks]
            return results.arrays, Description(described, checks)

        def identity() -> object | None:
            return (
                None
                if support.runs_users_code(self.graph)
                else (fingerprint(self.graph), target.name)
            )

        return Source(name, Signature(tuple(inputs), (), tuple(range(donated))), function, identity)


def record(
    function: Callable[..., Any],
    inputs: Sequence[TensorSpec],
    faking: contextlib.AbstractContextManager[Any] | None = None,
) -> Recording:
    """Trace a function on fake tensors."""
    with (
        waiting.stage("tracing", "the model"),
        collecting_rarely(),
        torch.no_grad(),
        dynamo.marked_as_compiling(),  # libraries then leave out their shortcuts that read data
        faking or modes.fake_mode(),
    ):
        fakes = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
        graph, returned = _run_under(_Verbatim(), function, fakes)
        if any(operators.is_mutable(node.target) for node in graph.nodes):
            # Only now: functionalising torch's composite ops would fix symbolic sizes.
            graph.output(returned)
            functional = torch.func.functionalize(nodes.GraphInterpreter(graph).run)
            graph, returned = _run_under(expansion.Recorder(), functional, fakes)
    graph.output(returned)
    nodes.remove_unused(graph, lambda node: nodes.example(node) is not None)
    weights = _lift_weights(graph, modes.fake_mode_of(fakes[0]))
    normalise(graph)
    return Recording(graph, weights)


class _Verbatim(expansion.Recorder):
    def write(self, op: Any, args: Any, kwargs: Any) -> Any:
        return self.run(op, args, kwargs)


def _run_under(
    recorder: expansion.Recorder, function: Callable[..., Any], fakes: Sequence[Tensor]
) -> tuple[Graph, list[torch.fx.Node]]:
    with recorder:
        results = pytree.tree_leaves(function(*map(recorder.placeholder, fakes)))
    return recorder.graph, [recorder.node_of(x) for x in results if isinstance(x, Tensor)]


@contextlib.contextmanager
def attributes_restored(model: torch.nn.Module) -> Iterator[None]:
    """Restore a model's attributes after the block, so that it keeps none of a recording's fake
    tensors.
    """
    tables = [vars(part) for part in model.modules()]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)


def _lift_weights(graph: Graph, fake_mode: Any) -> list[Tensor]:
    weights, last = [], graph.find_nodes(op="placeholder")[-1]
    for constant in graph.find_nodes(op="get_attr"):
        if constant.users:
            weights.append(nodes.attribute(constant))
            with graph.inserting_after(last):
                last = graph.placeholder(f"weight_{len(weights)}")
            last.meta[node_meta.EXAMPLE] = fake_mode.from_tensor(weights[-1], static_shapes=True)
            last.meta[nodes.INPUT] = Input(last.name, is_weight=True)
            constant.replace_all_uses_with(last)
        graph.erase_node(constant)
    return weights
