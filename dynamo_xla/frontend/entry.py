"""The `torch.compile` backend: from Dynamo's graph to a callable that runs on XLA."""

import dataclasses
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dynamo_xla import devices, waiting
from dynamo_xla.compat import dynamo, frames, graphs, node_meta, saving
from dynamo_xla.compat.dynamo_messages import original_name, resumed_line
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.frontend import aliasing, graph_breaks, sharding, view_writes
from dynamo_xla.frontend.ahead_of_time import Saveable, SavedGraph, pickled_aten
from dynamo_xla.frontend.aot import AotCompiler
from dynamo_xla.frontend.aten import refuse
from dynamo_xla.frontend.options import Options
from dynamo_xla.frontend.recompiles import MissHandler
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.graph import events, fallback_reasons
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.graph.inputs import Input
from dynamo_xla.lowering import eager_checks, nodes, support
from dynamo_xla.lowering.passes.recurrent import scan_recurrent_layers
from dynamo_xla.runtime.memory import cpu_storage, writeback

_UNTRACEABLE_FIX = (
    "Pass Python numbers where an op takes a tensor or a number, and avoid boolean indices."
)
_SHARED_MEMORY = FallbackReason(
    Cause.FALLBACK,
    "a tensor that it writes to shares memory with another, in a way that it was not traced for",
    "Give each a `.clone()` of its own, or tie them before the first call.",
    None,
    "inputs that share memory",
)
_histories: weakref.WeakKeyDictionary[types.CodeType, History] = weakref.WeakKeyDictionary()


def xla_backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    frames.wrap_running_callback(MissHandler)
    code = dynamo.traced_code()
    history = History(original_name(code.co_name) if code else "graph")
    history = _histories.setdefault(code, history) if code else history
    parsed = Options.parse(options, mode)
    if not saving.is_compiling_ahead():
        return compile_graph(module, example_inputs, parsed, history)
    saved = SavedGraph(history.name, parsed, saving.pickled(module, ()))
    with saving.without_own_saving():
        return Saveable(compile_graph(module, example_inputs, parsed, history, saved=saved), saved)


xla_backend.reset = _histories.clear  # type: ignore[attr-defined]


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    history: History,
    weight_names: Mapping[int, str] | None = None,
    rename: Callable[[str], str] = str,
    saved: SavedGraph | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs.

    `weight_names`, by `id`, and `rename` improve on Dynamo's names for the graph's inputs.
    `saved` is given the ATen graph, if that alone can stand for Dynamo's.
    """
    events.starting()
    code = dynamo.traced_code()
    found = graph_breaks.around(module, code)
    graphs.assert_on_tensors(module)
    if options.full_graph and (reads := dynamo.value_reads(module)):
        read = fallback_reasons.from_op("item", support.READS_VALUE, nodes.line_of(reads[0]))
        return lambda *args: refuse(read, history.name, [*args])
    inputs = [
        Input(name, is_weight=True)
        if (name := (weight_names or {}).get(id(example)))
        else Input.from_expression(
            rename(dynamo.input_source(node)), isinstance(example, torch.nn.Parameter)
        )
        for node, example in zip(
            module.graph.find_nodes(op="placeholder"), example_inputs, strict=True
        )
    ]
    if found.after is None and code is not None and resumed_line(code.co_name) is None:
        sharding.require_matches(options, inputs)  # a piece of a function sees only some names
    _realign([x for x, each in zip(example_inputs, inputs, strict=True) if each.is_weight])
    refused = eager_checks.refused_call(module, node_meta.DYNAMO_EXAMPLE)
    scan_recurrent_layers(module)
    compiler = AotCompiler(
        options, history, inputs, code, found.after, graph_breaks.why_recompiled(code, rename)
    )
    compiler.pickle_plain = pickled_aten if saved and refused is None else None
    try:
        view_writes.take_as_other_views(module)
        with waiting.stage("tracing", history.name), collecting_rarely():
            run = compiler.compile(module, example_inputs)
        if saved and compiler.plain_graph:
            saved.graph, saved.is_aten = compiler.plain_graph, True
        if compiler.written:
            in_eager = _in_eager(module, _SHARED_MEMORY, history.name, options.full_graph)
            run = aliasing.guarded(run, example_inputs, compiler.written, in_eager)
    except dynamo.UNTRACEABLE as error:
        # Dynamo would skip the frame for these, where nobody counts it.
        op = str(getattr(error, "func", "an op"))
        run = _in_eager(
            module, _untraceable(op, _UNTRACEABLE_FIX), history.name, options.full_graph
        )
    except view_writes.NoOtherView:
        op, fix = "a write to the windows of aten.unfold", "Write to a slice of the tensor itself."
        run = _in_eager(module, _untraceable(op, fix), history.name, options.full_graph)
    if refused is not None:
        run = _first_in_eager(module, refused, run)
    return found.wrap(run, history.name, options.full_graph)


def _untraceable(op: str, fix: str) -> FallbackReason:
    reason = f"AOTAutograd cannot trace through {op}, so all of this graph runs in eager"
    return FallbackReason(Cause.FALLBACK, reason, fix, None, op)


def _first_in_eager(
    module: GraphModule, refused: Node, run: Callable[..., Any]
) -> Callable[..., Any]:
    """Let eager raise its own error. If a call gets through, only the trial's values were bad."""
    op = nodes.op_name(refused)
    reason = f"this call ran in eager, to see whether eager accepts the arguments of {op}"
    doubt = FallbackReason(
        Cause.FALLBACK, reason, "Later calls run on XLA.", nodes.line_of(refused), op
    )
    accepted = threading.Event()

    def run_once_accepted(*args: Any) -> Any:
        if accepted.is_set():
            return run(*args)
        writeback.sync_to_host()
        results = module(*args)
        accepted.set()
        events.record_fallback(doubt)
        return results

    return dynamo.untraced(run_once_accepted)


def _in_eager(
    module: GraphModule, fallback: FallbackReason, name: str, full_graph: bool
) -> Callable[..., Any]:
    where = next(filter(None, map(nodes.line_of, module.graph.nodes)), None)
    fallback = dataclasses.replace(fallback, where=where)

    def run_in_eager(*args: Any) -> Any:
        if full_graph:
            raise GraphBreakError(fallback.message(name))
        events.record_fallback(fallback)
        return module(*args)

    return dynamo.untraced(run_in_eager)


def _realign(weights: Sequence[Any]) -> None:
    """Move misaligned weights to 64-byte aligned memory, before autograd takes references."""
    plain = [w for w in weights if type(w) in (torch.Tensor, torch.nn.Parameter)]
    dense = [w for w in plain if w.is_cpu and w.layout == torch.strided and not w.is_quantized]
    if any(map(cpu_storage.is_misaligned, dense)) and not devices.forked:
        with devices.own_cpu().state_lock:
            cpu_storage.realign(dense, range(len(dense)), own_executions=0)
