"""Tracing without Dynamo, for callers that know their inputs and need no guards.

It is several times quicker. Python runs once, and any tensor that it reaches counts as a weight.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from dynamo_xla.compat import dynamo, modes, node_meta, operators, pytree
from dynamo_xla.frontend.aten import Origin, compile_aten, frozen_if_asked
from dynamo_xla.frontend.options import Options
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.graph.history import History
from dynamo_xla.graph.inputs import Input
from dynamo_xla.lowering import expansion, nodes
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes import normalise


@dataclass(frozen=True)
class Recording:
    #: It takes the inputs and then the weights, and returns a flat list of tensors.
    graph: Graph
    weights: Sequence[Tensor]

    def compiled(self, name: str, options: Options) -> Callable[..., Sequence[Tensor]]:
        """Compile the recording. The result takes contiguous tensors of the recorded shapes."""
        module, origin = GraphModule(torch.nn.Module(), self.graph), Origin(History(name), name)
        with collecting_rarely():
            run = frozen_if_asked(module, options, lambda x: compile_aten(x, options, origin)[0])
        weights = self.weights
        return lambda *inputs: run([*inputs, *weights])


def record(
    function: Callable[..., Any],
    inputs: Sequence[TensorSpec],
    faking: contextlib.AbstractContextManager[Any] | None = None,
    updated: int = 0,
) -> Recording:
    """Trace a function on fake tensors.

    Its first `updated` results are the new values of its first inputs.
    """
    with (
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
    for old, new in zip(graph.find_nodes(op="placeholder")[:updated], returned, strict=False):
        write = graph.call_function(torch.ops.aten.copy_.default, (old, new))
        write.meta[node_meta.EXAMPLE] = nodes.example(old)
        old.meta[nodes.INPUT] = Input(old.name, is_weight=True)  # state, which may stay on a device
    graph.output(returned[updated:])
    nodes.remove_unused(graph, _is_only_a_value)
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


def _is_only_a_value(node: torch.fx.Node) -> bool:
    return nodes.example(node) is not None and node.target is not torch.ops.aten.copy_.default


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
