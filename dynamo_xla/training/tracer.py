"""The conditions under which Dynamo traces for `dynamo_xla.compile`."""

import contextlib
import threading
from typing import Any

from dynamo_xla.compat import capturing, dynamo, frames, wording
from dynamo_xla.frontend.misses import MissHandler
from dynamo_xla.graph.history import History
from dynamo_xla.graph.interruptions import Interruption


class Tracer(MissHandler):
    """Its settings hold only during a trace, so no other code sees them."""

    def __init__(self, history: History, *, whole_step: bool, full_graph: bool) -> None:
        super().__init__()
        self._history, self._whole_step, self._full_graph = history, whole_step, full_graph
        self._call = threading.local()

    def before_call(self, args: Any, kwargs: Any) -> None:
        if self._whole_step:  # an int passed to a training step is most likely its index
            given = [*enumerate(args), *kwargs.items()]
            self._call.ints = [key for key, value in given if type(value) is int]

    def past_the_limit(self, interruption: Interruption) -> None:
        self._history.calls += 1  # or it would be counted again, as a skipped frame
        super().past_the_limit(interruption)

    def trace(self, miss: frames.Miss) -> Any:
        settings = capturing.dynamo_settings(
            whole_step=self._whole_step, full_graph=self._full_graph
        )
        with dynamo.config.patch(settings), contextlib.ExitStack() as stack:
            if self._whole_step:
                ints = map(wording.argument_expression, self._call.ints)
                stack.enter_context(capturing.symbolic_from_the_start(ints))
                stack.enter_context(capturing.tracing_a_whole_step())
            return super().trace(miss)
