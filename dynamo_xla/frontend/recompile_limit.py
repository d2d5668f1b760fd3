"""Counting the calls that run in eager because Dynamo will not recompile a frame again."""

import types
import weakref
from collections.abc import Callable
from typing import Any

from dynamo_xla.compat import dynamo, frames
from dynamo_xla.compat.wording import original_name
from dynamo_xla.graph import events
from dynamo_xla.graph.interruptions import Cause, Interruption
from dynamo_xla.user_code import SourceLine

FIX = "Keep what changes in a tensor, or raise torch._dynamo.config.recompile_limit."


class LimitWatch:
    """A `frames.Around`. Left alone, Dynamo would stop asking about such a frame."""

    def __init__(self) -> None:
        self._exhausted: weakref.WeakKeyDictionary[types.CodeType, Any] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, code: types.CodeType, trace: Callable[[], Any]) -> Any:
        circumstances = dynamo.config.recompile_limit, frames.graph_count(code)
        if self._exhausted.get(code) != circumstances:
            verdict = trace()
            if not frames.hit_the_limit(verdict):
                return verdict
            self._exhausted[code] = circumstances
        name = original_name(code.co_name)
        reason = f"{name} runs in eager: Dynamo has recompiled it as often as it will"
        where = SourceLine(code.co_filename, code.co_firstlineno, name)
        op = f"past the recompile limit: {name}"
        events.hand_to_eager(Interruption(Cause.BREAK, reason, FIX, where, op))
        return frames.in_eager_this_time()
