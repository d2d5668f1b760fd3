"""Running a function once, and recording its graphs, breaks and fallbacks."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from dynamo_xla import api
from dynamo_xla.compat import modes, pjrt
from dynamo_xla.compiling import compiler
from dynamo_xla.diagnostics import accuracy, profile
from dynamo_xla.diagnostics.allow_execution import allow_execution
from dynamo_xla.diagnostics.explanation import Explanation
from dynamo_xla.diagnostics.flops import count_flops
from dynamo_xla.diagnostics.report import Divergence, EagerReport, GraphReport
from dynamo_xla.diagnostics.rollback import Rollback, rolled_back
from dynamo_xla.errors import XlaWarning
from dynamo_xla.executable import Executable
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import FallbackReason
from dynamo_xla.graph.segment import Call, Segment
from dynamo_xla.lowering import nodes, support
from dynamo_xla.runtime.launcher import sync
from dynamo_xla.training import discovery


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `fn` once on XLA, and report every graph, break and fallback with its source line.

    Weights, gradients, optimizer state and the random state are put back afterwards.
    """
    return explain_call(fn, args, kwargs, check=False)


def explain_call(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, check: bool
) -> Explanation:
    """Explain one call. With `check`, also compare every op with eager."""
    sync()
    given, plain = api.inside(fn), api.uncompiled(fn)
    options = (
        dataclasses.replace(given.options, full_graph=False, resident=False) if given else Options()
    )
    inner = api.CompiledFunction(plain, options, given.history.name if given else None, None)
    with (
        rolled_back(discovery.reach_of(plain, [*args, *kwargs.values()])) as rollback,
        allow_execution(True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", XlaWarning)
        collector = _Collector(rollback, check)
        with (
            events.executing.heard_by(collector.executed),
            events.fell_back.heard_by(collector.fell_back),
            events.step_split.heard_by(collector.step_split),
        ):
            inner.call(args, kwargs)
    pieces = list(collector.pieces.values())
    eager = [piece for piece in pieces if isinstance(piece, EagerReport)]
    return Explanation(
        inner.history.name,
        pieces,
        graphs=[piece for piece in pieces if isinstance(piece, GraphReport)],
        breaks=[piece for piece in eager if piece.op is None or piece in collector.breaks],
        fallbacks=[piece for piece in eager if piece.op is not None],
        checked=check,
        divergence=collector.divergence,
    )


class _Collector:
    def __init__(self, rollback: Rollback, check: bool) -> None:
        self._rollback, self._check = rollback, check
        self._is_checking = False
        self.pieces: dict[Any, GraphReport | EagerReport] = {}
        self.breaks: set[EagerReport] = set()
        self.divergence: Divergence | None = None

    def executed(self, segment: Segment, executable: Executable, call: Call) -> None:
        if self._is_checking:
            return
        self._rollback.save(call.tensors[index] for index in segment.updated)
        if (segment, executable.key) in self.pieces:
            return
        self.pieces[segment, executable.key] = _describe(segment, executable, call)
        if self._check and self.divergence is None:
            self._is_checking = True  # the check's own execution is not the function's
            with modes.plain_torch():
                self.divergence = accuracy.first_divergence(segment, call)
            self._is_checking = False

    def step_split(self, fallback: FallbackReason) -> None:
        if fallback.where is None:  # the pieces report the ones with a line
            self.fell_back(fallback)

    def fell_back(self, fallback: FallbackReason) -> bool:
        report = EagerReport(fallback.reason, fallback.fix, fallback.where, fallback.op)
        self.pieces.setdefault(report, report)
        if fallback.is_break:
            self.breaks.add(report)
        return True


def _describe(segment: Segment, executable: Executable, call: Call) -> GraphReport:
    # Kernels are opaque, so the arithmetic is counted as XLA alone would do it.
    source = segment.source(call, kernels=False)
    types = [jax.ShapeDtypeStruct(*kind) for kind in source.signature.argument_types()]
    with pjrt.own_jax_settings():
        axes = list(source.processes.shape.items()) if source.processes else None
        flops = count_flops(
            jax.make_jaxpr(lambda *a: source.function(*a)[0], axis_env=axes)(*types)
        )
    ops = [node for node in segment.graph.nodes if support.is_tensor_op(node)]
    memory = executable.loaded.get_compiled_memory_stats()
    hlo = "\n".join(module.to_string() for module in executable.loaded.hlo_modules())
    return GraphReport(
        name=segment.name,
        hash=segment.fingerprint[:16],
        cause=str(segment.cause),
        where=next(filter(None, map(nodes.line_of, ops)), None),
        ops=len(ops),
        inputs=segment.input_count,
        outputs=segment.output_count,
        flops=flops,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        scratch_bytes=memory.temp_size_in_bytes,
        aten=segment.graph.python_code("self", verbose=True).src.strip(),
        stablehlo=compiler.lower(segment.source(call), segment.placement.device)[0].as_text(
            debug_info=True
        ),
        hlo=hlo,
        sizes=tuple(segment.padded_sizes(call)),
        profile=profile.measure(segment, executable, call, hlo),
    )
