"""The `torch.compile` backend: from Dynamo's graph to a callable that runs on XLA."""

import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from dynamo_xla.compat import aten, dynamo
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.graph import breaks, freezing, interruptions, placements, watch
from dynamo_xla.graph.history import History
from dynamo_xla.graph.origin import Cause, Input, Interruption
from dynamo_xla.graph.partition import Piece, partition
from dynamo_xla.graph.segment import Segment
from dynamo_xla.lowering import nodes, support
from dynamo_xla.lowering.passes import normalise, recompute
from dynamo_xla.lowering.passes.recurrent import scan_recurrent_layers
from dynamo_xla.options import Options
from dynamo_xla.runtime import executor as executors
from dynamo_xla.runtime import ownership, relocation
from dynamo_xla.source import original_name, resumed_line

_histories: weakref.WeakKeyDictionary[types.CodeType, History] = weakref.WeakKeyDictionary()


def xla_backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="xla")` finds through the package's entry point."""
    code = dynamo.traced_code()
    history = History(original_name(code.co_name) if code else "graph")
    history = _histories.setdefault(code, history) if code else history
    return compile_graph(module, example_inputs, Options.parse(options, mode), history)


xla_backend.reset = _histories.clear  # type: ignore[attr-defined]


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    history: History,
    weight_names: Mapping[int, str] | None = None,
    rename: Callable[[str], str] = str,
) -> Callable[..., Any]:
    """`weight_names`, by `id`, and `rename` improve on Dynamo's names for the graph's inputs."""
    watch.debug_level()
    code = dynamo.traced_code()
    found = breaks.around(module, code)
    if options.full_graph and (reads := dynamo.value_reads(module)):
        read = interruptions.from_op("item", support.READS_VALUE, nodes.line_of(reads[0]))
        return lambda *args: _refuse(read, history.name, [*args])
    inputs = [
        Input(name, is_weight=True)
        if (name := (weight_names or {}).get(id(example)))
        else Input.from_source(
            rename(dynamo.input_source(node)), isinstance(example, torch.nn.Parameter)
        )
        for node, example in zip(
            module.graph.find_nodes(op="placeholder"), example_inputs, strict=True
        )
    ]
    if found.after is None and code is not None and resumed_line(code.co_name) is None:
        placements.require_matches(options, inputs)  # a piece of a function sees only some names
    _realign([x for x, each in zip(example_inputs, inputs, strict=True) if each.is_weight])
    scan_recurrent_layers(module)
    compiler = _Compiler(
        options, history, inputs, code, found.after, breaks.why_recompiled(code, rename)
    )
    try:
        run = dynamo.aot_compile(
            module,
            example_inputs,
            forward=compiler.forward,
            backward=compiler.backward,
            inference=compiler.inference,
            partition=_split_forward_and_backward,
        )
        run = compiler.shortcut or run
    except dynamo.UNTRACEABLE as error:
        # Dynamo would skip the frame for these, where nobody counts it.
        run = _in_eager(module, error, history.name, options.full_graph)
    return found.wrap(run, history.name, options.full_graph)


def _in_eager(module: GraphModule, error: Any, name: str, full_graph: bool) -> Callable[..., Any]:
    op = str(getattr(error, "func", "an op"))
    reason = f"AOTAutograd cannot trace through {op}, so all of this graph runs in eager"
    where = next(filter(None, map(nodes.line_of, module.graph.nodes)), None)
    fix = "Pass Python numbers where an op takes a tensor or a number, and avoid boolean indices."
    interruption = Interruption(Cause.FALLBACK, reason, fix, where, op)

    def run_in_eager(*args: Any) -> Any:
        if full_graph:
            raise GraphBreakError(interruption.message(name))
        watch.interrupted(interruption)
        return module(*args)

    return dynamo.untraced(run_in_eager)


def _realign(weights: Sequence[Any]) -> None:
    """Now is the best time: autograd does not hold the weights yet."""
    plain = [w for w in weights if type(w) in (torch.Tensor, torch.nn.Parameter)]
    dense = [w for w in plain if w.is_cpu and w.layout == torch.strided and not w.is_quantized]
    misaligned = [w for w in dense if relocation.is_misaligned(w)]
    if misaligned and not executors.forked:
        with executors.for_device(None).state_lock:
            for weight in ownership.movable(misaligned, thorough=True):
                relocation.realign(weight)


def _split_forward_and_backward(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    recompute.save_random_results(joint.graph)
    return dynamo.min_cut_rematerialization_partition(joint, *args, **kwargs)


class _Compiler:
    """Compiles the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(
        self,
        options: Options,
        history: History,
        inputs: Sequence[Input],
        code: types.CodeType | None,
        ended_by: Interruption | None,
        failed_guard: str | None,
    ) -> None:
        self.options, self.history, self.inputs, self.ended_by = options, history, inputs, ended_by
        self.function = code and (code.co_filename, code.co_firstlineno, code.co_name)
        self.failed_guard = failed_guard
        self.by_placeholder: dict[str, Input] = {}
        #: The graph without AOTAutograd's wrapper, where that would only add to each call's cost.
        self.shortcut: Callable[..., Any] | None = None
        self._has_fallbacks = False

    def inference(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        self._name_inputs(module)
        recompute.duplicate_checkpointed(module.graph)
        is_plain = dynamo.needs_no_runtime_wrapper(module, len(self.inputs))
        freeze = self.options.freeze
        run = freezing.compile_frozen(module, self._compile) if freeze else self._compile(module)
        if is_plain and not self._has_fallbacks:  # the wrapper turns autocast off for those
            self.shortcut = lambda *args: run([*args])
        return run

    def forward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if self.options.freeze:
            raise ValueError(
                "Option freeze is for inference, but this call needs gradients. "
                "Call the model under torch.no_grad(), or leave the option out."
            )
        self._name_inputs(module)
        return self._compile(module)

    def backward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        for node in module.graph.find_nodes(op="placeholder"):
            if node.name in self.by_placeholder:
                node.meta["input"] = self.by_placeholder[node.name]
        return self._compile(module, Cause.BACKWARD)

    def _name_inputs(self, module: GraphModule) -> None:
        for node in module.graph.find_nodes(op="placeholder"):
            index = dynamo.dynamo_input_index(node)
            if index is not None and index < len(self.inputs):
                node.meta["input"] = self.by_placeholder[node.name] = self.inputs[index]

    def _compile(self, module: GraphModule, cause: Cause = Cause.END) -> Any:
        is_backward = cause is Cause.BACKWARD
        part = "backward" if is_backward else ""
        name = f"{self.history.name} ({part})" if part else self.history.name
        numbers = iter(range(len(module.graph.nodes)))
        place = placements.chooser(self.options)

        def make_segment(piece: Piece, ended_by: Interruption | None) -> Segment:
            ended_by = ended_by or (None if is_backward else self.ended_by)
            return Segment(
                *piece,
                placement=place(piece.graph),
                history=self.history,
                name=name,
                cause=ended_by.cause if ended_by else cause,
                ended_by=ended_by,
                place=(self.function, part, next(numbers)),
                failed_guard=self.failed_guard,
            )

        normalise(module.graph)
        plan = partition(module.graph, make_segment, guarded=not is_backward)
        self._has_fallbacks = bool(plan.fallbacks)
        if plan.fallbacks and self.options.full_graph:
            return dynamo.boxed_function(functools.partial(_refuse, plan.fallbacks[0], name))
        return dynamo.boxed_function(_outside_modes(dynamo.boxed(module, plan.host)))


def _outside_modes(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Eager mode must not take a compiled function's views and fallbacks for ops of its own."""

    def run_graph(args: list[Any]) -> Any:
        if not aten.has_dispatch_modes():
            return run(args)
        with aten.no_dispatch_modes():
            return run(args)

    return run_graph


def _refuse(fallback: Interruption, name: str, args: list[Any]) -> None:
    """Raised at the call, where Dynamo does not wrap it in an error of its own."""
    raise GraphBreakError(fallback.message(name))
