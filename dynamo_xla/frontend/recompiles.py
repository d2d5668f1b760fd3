"""What happens when Dynamo has no graph for a frame: reuse, a trace, or counted eager."""

import types
import weakref
from typing import Any

from dynamo_xla import waiting
from dynamo_xla.compat import dynamo, frames, graphs
from dynamo_xla.compat.dynamo_messages import original_name
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.user_code import SourceLine

LIMIT_FIX = "Keep what changes in a tensor, or raise torch._dynamo.config.recompile_limit."


class MissHandler:
    """Decides what to do with a frame that Dynamo has no graph for."""

    def __init__(self) -> None:
        self._exhausted: weakref.WeakKeyDictionary[types.CodeType, Any] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, miss: frames.Miss) -> Any:
        with frames.compile_lock:
            if reused := miss.graph_made_meanwhile():
                return reused
            code, circumstances = miss.code, (dynamo.config.recompile_limit, miss.graph_counts())
            if self._exhausted.get(code) != circumstances:
                with waiting.stage("tracing", original_name(code.co_name)), collecting_rarely():
                    verdict = self.trace(miss)
                if not frames.hit_the_limit(verdict):
                    return verdict
                self._exhausted[code] = circumstances
        # Left alone, Dynamo would stop asking about the frame, and nobody would count its calls.
        name = original_name(code.co_name)
        reason = f"{name} runs in eager: Dynamo has recompiled it as often as it will"
        where = SourceLine(code.co_filename, code.co_firstlineno, name)
        op = f"past the recompile limit: {name}"
        self.past_the_limit(FallbackReason(Cause.BREAK, reason, LIMIT_FIX, where, op))
        return miss.in_eager_this_time()

    def past_the_limit(self, fallback: FallbackReason) -> None:
        events.record_fallback(fallback)

    def trace(self, miss: frames.Miss) -> Any:
        # Exclude duplicate entries and other backends from the recompile limit. torch's
        # `isolate_recompiles` is one switch for all threads, and older versions lack it.
        others, limits = miss.graph_counts()[1], ("recompile_limit", "accumulated_recompile_limit")
        raised = {name: getattr(dynamo.config, name) + others for name in limits}
        with dynamo.config.patch(raised), graphs.traceable_tensor_checks():
            return miss.trace()
