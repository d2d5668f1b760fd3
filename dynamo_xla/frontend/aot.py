"""From the ATen graphs that AOTAutograd makes of one of Dynamo's, to callables that run on XLA."""

import dataclasses
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from dynamo_xla.compat import dynamo
from dynamo_xla.frontend import select_placement, view_writes
from dynamo_xla.frontend.aten import Origin, compile_aten, frozen_if_asked
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.freezing import Boxed
from dynamo_xla.graph.history import History
from dynamo_xla.graph.inputs import Input
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.passes import recompute
from dynamo_xla.runtime import async_errors


class AotCompiler:
    def __init__(
        self,
        options: Options,
        history: History,
        inputs: Sequence[Input],
        code: types.CodeType | None,
        ended_by: FallbackReason | None,
        failed_guard: str | None,
    ) -> None:
        self.options, self.history, self.inputs, self.ended_by = options, history, inputs, ended_by
        self.function = code and (code.co_filename, code.co_firstlineno, code.co_name)
        self.failed_guard = failed_guard
        self._by_placeholder: dict[str, Input] = {}
        #: The graph without AOTAutograd's wrapper, where that would only add to each call's cost.
        self._shortcut: Callable[..., Any] | None = None
        self._has_fallbacks = self._has_async_errors = False
        #: The positions of Dynamo's inputs that the graph writes to.
        self.written: Collection[int] = ()
        #: If set, it makes `plain_graph` of a graph that needs no wrapper and writes to no input.
        self.pickle_plain: Callable[[GraphModule], bytes | None] | None = None
        self.plain_graph: bytes | None = None

    def compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        run = dynamo.aot_compile(
            module,
            example_inputs,
            forward=self._forward,
            backward=self._backward,
            inference=self._inference,
            partition=_split_forward_and_backward,
        )
        return (
            async_errors.read_before_backward(run)
            if self._has_async_errors
            else self._shortcut or run
        )

    def _inference(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        self._name_inputs(module)
        view_writes.take_from_inputs(module.graph)
        recompute.duplicate_checkpointed(module.graph)
        if dynamo.writes_after_the_graph():  # from results, which must then be on the host
            self.options = dataclasses.replace(self.options, resident=False)
        written = dynamo.make_plain(module, len(self.inputs), resumes=self.ended_by is not None)
        is_plain = written is not None and not self.written
        pickled = self.pickle_plain(module) if self.pickle_plain and is_plain else None
        run = frozen_if_asked(module, self.options, self._compile)
        if written is not None and not self._has_fallbacks:  # the wrapper ends autocast for those
            self._shortcut, self.plain_graph = _unboxed(run, written), pickled
        return run

    def _forward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        if self.options.freeze:
            raise ValueError(
                "Option freeze is for inference, but this call needs gradients. "
                "Call the model under torch.no_grad(), or leave the option out."
            )
        self._name_inputs(module)
        view_writes.take_from_inputs(module.graph)
        dynamo.mend_detached_results()
        self._has_async_errors = select_placement.placement_for(
            module.graph, self.options
        ).async_errors
        return self._compile(module)

    def _backward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        for node in module.graph.find_nodes(op="placeholder"):
            if node.name in self._by_placeholder:
                node.meta[nodes.INPUT] = self._by_placeholder[node.name]
        run = self._compile(module, Cause.BACKWARD)
        return (
            dynamo.boxed_function(async_errors.read_at_once(run)) if self._has_async_errors else run
        )

    def _name_inputs(self, module: GraphModule) -> None:
        self.written = dynamo.written_inputs(module.graph, len(self.inputs))
        for node in module.graph.find_nodes(op="placeholder"):
            index = dynamo.dynamo_input_index(node)
            if index is not None and index < len(self.inputs):
                node.meta[nodes.INPUT] = self._by_placeholder[node.name] = self.inputs[index]

    def _compile(self, module: GraphModule, cause: Cause = Cause.END) -> Boxed:
        is_backward = cause is Cause.BACKWARD
        origin = Origin(
            self.history,
            f"{self.history.name} (backward)" if is_backward else self.history.name,
            cause,
            None if is_backward else self.ended_by,
            (self.function, is_backward),
            self.failed_guard,
        )
        run, self._has_fallbacks = compile_aten(module, self.options, origin)
        return run


def _split_forward_and_backward(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    draws = recompute.save_random_results(joint.graph)
    return dynamo.partition_keeping(draws, joint, *args, **kwargs)


def _unboxed(run: Boxed, written: Sequence[int]) -> Callable[..., Any]:
    def run_writing(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[index] for index in written])
        return run([*args])

    return run_writing if written else lambda *args: run([*args])
