"""Dynamo and AOTAutograd."""

import contextlib
import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import exc as _exc
from torch._dynamo import utils as _utils
from torch._dynamo.backends.common import aot_autograd as _aot_autograd
from torch._functorch._aot_autograd import graph_compile as _graph_compile
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext as _TracingContext
from torch._subclasses import fake_tensor as _fake
from torch.autograd import profiler as _profiler
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from dynamo_xla.compat import graphs, patching
from dynamo_xla.compat.frames import TWIN

Unsupported = _exc.Unsupported
UserError = _exc.UserError
UncapturedHigherOrderOpError = _exc.UncapturedHigherOrderOpError
RecompileLimitHit = _exc.FailOnRecompileLimitHit
BackendCompilerFailed = _exc.BackendCompilerFailed
UNTRACEABLE = (_fake.DataDependentOutputException, _fake.DynamicOutputShapeException)
config = torch._dynamo.config
record_function = torch._C._profiler._RecordFunctionFast

AotCallback = Callable[[GraphModule, Sequence[Any]], Callable[[list[Any]], Any]]


def aot_compile(
    module: GraphModule,
    inputs: Sequence[Any],
    forward: AotCallback,
    backward: AotCallback,
    inference: AotCallback,
    partition: Callable[..., Any],
) -> Callable[..., Any]:
    tracing = contextlib.ExitStack()

    def once_traced(then: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            tracing.close()
            return then(*args, **kwargs)

        return call

    compile_graph = _aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=once_traced(inference),
        partition_fn=once_traced(partition),
        keep_inference_input_mutations=True,
    )
    graphs.keep_interpolation_whole(module)
    # torch's own recomputation pass refuses random ops; `passes/recompute.py` does its job.
    with (
        torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False),
        # No saved activation is written over here, so torch need not refuse `retain_graph`.
        patching.replaced(_graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        graphs.keeping_checks(module),
        marked_as_compiling(),
        tracing,
    ):
        tracing.enter_context(_keeping_unused_draws())
        return compile_graph(module, inputs)


def _keeping_unused_draws() -> contextlib.AbstractContextManager[None]:
    """Keep dead-code removal from dropping a random op, which would shift every later seed."""
    is_impure = Node.is_impure

    def is_impure_or_random(node: Node, *args: Any, **kwargs: Any) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return is_random or is_impure(node, *args, **kwargs)

    return patching.replaced(Node, "is_impure", is_impure_or_random)


def partition_keeping(
    kept: Sequence[Node], joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    """Split a joint graph. The forward graph runs the `kept` nodes, even if they are unused."""
    end = num_fwd_outputs + len(kept)
    _splice_results(joint.graph, slice(num_fwd_outputs, num_fwd_outputs), kept)
    forward, backward = min_cut_rematerialization_partition(
        joint, *args, num_fwd_outputs=end, **kwargs
    )
    _splice_results(forward.graph, slice(num_fwd_outputs, end), ())
    forward.recompile()
    return forward, backward


def _splice_results(graph: Graph, where: slice, new: Sequence[Node]) -> None:
    output = graph.output_node()
    results: list[Any] = [*output.args[0]]  # type: ignore[misc]
    descriptions = [*output.meta.get("desc", [None] * len(results))]
    results[where], descriptions[where] = new, [None] * len(new)
    output.args, output.meta["desc"] = (results,), descriptions


def marked_as_compiling() -> contextlib.AbstractContextManager[None]:
    """Make `is_compiling()` true.

    torch 2.11 omits that, so other threads take the trace for theirs.
    """
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    session = getattr(torch.compiler, "_compile_session_context", None)
    return session() if session else patching.replaced(torch.compiler, "_is_compiling_flag", True)


def make_plain(module: GraphModule, input_count: int, *, resumes: bool) -> list[int] | None:
    """Let the inference graph being compiled take and return just what Dynamo's does.

    Returns the inputs that it writes to, as autograd sees it; or None if it needs its wrapper.
    If the function `resumes` after a break, the wrapper tells the next graph which sizes vary.
    """
    facts = _TracingContext.get().fw_metadata
    inputs, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    if facts is None or [*map(dynamo_input_index, inputs)] != list(range(input_count)):
        return None
    is_plain = (
        all(map(at_most_overwritten, facts.input_info))
        and all(each.output_type.name in ("non_alias", "is_input") for each in facts.output_info)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in facts.input_info))
        and not (
            (resumes and facts.dynamic_outputs) or facts.tokens or facts.num_intermediate_bases
        )
        and facts.grad_enabled_mutation is None
        and all(type(each).__name__ == "PlainAOTOutput" for each in output.meta["desc"])
    )
    if not is_plain:
        return None
    pairs: Any = zip(output.args[0], facts.output_info, strict=True)  # type: ignore[arg-type]
    output.args = (
        tuple(inputs[f.base_idx] if f.output_type.name == "is_input" else x for x, f in pairs),
    )
    return [*facts.mutated_graph_handled_indices_seen_by_autograd]


def writes_after_the_graph() -> bool:
    """Whether the wrapper of the graph being compiled changes some of its inputs."""
    facts = _TracingContext.get().fw_metadata
    return facts is None or not all(map(at_most_overwritten, facts.input_info))


def input_views(graph: Graph) -> list[int]:
    """The positions of the results that the wrapper makes again, as views of its inputs."""
    facts = _TracingContext.get().fw_metadata
    return [
        position
        for position, each in enumerate(graph.output_node().meta.get("desc") or ())
        if facts and type(each).__name__ == "PlainAOTOutput"
        if facts.output_info[each.idx].output_type.name == "alias_of_input"
    ]


def mend_detached_results() -> None:
    """Fix the metadata for returning `view, view.detach()`.

    AOTAutograd would apply the view twice.
    """
    facts = _TracingContext.get().fw_metadata
    for each in facts.output_info if facts else ():
        is_from_result = each.output_type.name == "alias_of_intermediate_base_is_user_output"
        if is_from_result and not each.requires_grad and each.view_meta_sequence:
            each.view_meta_sequence.sequence = []


def new_values(graph: Graph) -> dict[Node, Node]:
    """For each value that the graph or its wrapper writes to an input, that input."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    found = {node.args[1]: node.args[0] for node in writes if node.args[0].op == "placeholder"}
    inputs = {str(node.meta.get("desc")): node for node in graph.find_nodes(op="placeholder")}
    output = graph.output_node()
    for value, each in zip(output.args[0], output.meta.get("desc") or (), strict=False):  # type: ignore[arg-type]
        if (written := inputs.get(str(getattr(each, "mutated_input", "")))) is not None:
            found[value] = written
    return found


def written_inputs(graph: Graph, input_count: int) -> set[int]:
    """The positions of Dynamo's inputs that the graph being compiled, or its wrapper, writes to."""
    inputs, facts = graph.find_nodes(op="placeholder"), _TracingContext.get().fw_metadata
    pairs = zip(inputs, facts.input_info if facts else (), strict=False)
    found = {dynamo_input_index(node) for node, each in pairs if each.mutates_data}
    is_known = None not in found and facts and len(inputs) == len(facts.input_info)
    has_writes = facts is None or any(each.mutates_data for each in facts.input_info)
    return found if is_known else set(range(input_count * has_writes))  # type: ignore[return-value]


def at_most_overwritten(facts: Any) -> bool:
    return facts.mutation_type.name != "MUTATED_OUT_GRAPH" and not (
        facts.mutates_metadata
        or facts.mutates_storage_metadata
        or facts.mutation_inductor_storage_resize
    )


def boxed(root: GraphModule, graph: Graph) -> Callable[[list[Any]], Any]:
    """A graph as a function that empties its argument list, so inputs can be freed early."""
    graph.set_codegen(_BoxedCodeGen())
    return boxed_function(GraphModule(root, graph).forward)


def boxed_function(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    run = functools.partial(function)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def traced_code() -> types.CodeType | None:
    """The function whose frame Dynamo is compiling."""
    codes = _TracingContext.get_traced_code()
    return codes[0] if codes else None


def input_source(placeholder: Node) -> str:
    """The Python expression that one of Dynamo's graph inputs comes from."""
    source = getattr(placeholder, "_dynamo_source", None)
    return placeholder.name if source is None else source.name


def dynamo_input_index(placeholder: Node) -> int | None:
    """Which of Dynamo's inputs a placeholder of an AOTAutograd graph stands for."""
    description = placeholder.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None  # type: ignore[union-attr]


def value_reads(module: GraphModule) -> list[Node]:
    """The user's `.item()` calls. Dynamo also reads the Python floats that it passes as tensors."""
    return [
        node
        for node in module.graph.find_nodes(op="call_method", target="item")
        if not getattr(node.all_input_nodes[0].meta.get("grapharg"), "pass_arg_as_tensor", False)
    ]


def break_ending(module: GraphModule) -> Any:
    """The graph break that ended this graph, with `.reason` and `.user_stack`; or None."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason if reason is not None and reason.graph_break else None


def breaks_so_far() -> list[Any]:
    return _utils.graph_break_reasons


def failed_guard(code: types.CodeType) -> str | None:
    """Why Dynamo could not reuse its latest graph for this function."""
    latest = map(str, _utils.guard_failures.get(code, [])[-config.recompile_limit :])
    reasons = [reason for reason in latest if TWIN not in reason]
    numbered = [(int(m[1]), m[2]) for r in reasons if (m := re.match(r"\d+/(\d+): (.*)", r, re.S))]
    return max(reversed(numbered), key=lambda pair: pair[0])[1] if numbered else None


def set_up_inductor(graphs: int, *, freezes: bool) -> None:
    """Configure Inductor for the whole process.

    Dynamo reads the freezing setting too, so no option will do.
    """
    import torch._inductor.config

    config.recompile_limit = max(config.recompile_limit, graphs)
    torch._inductor.config.freezing = freezes


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled
