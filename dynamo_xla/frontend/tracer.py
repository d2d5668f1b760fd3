"""The conditions under which Dynamo traces for `dynamo_xla.compile`."""

import contextlib
import dataclasses
import re
import threading
import weakref
from typing import Any, NamedTuple

from dynamo_xla.compat import capturing, dynamo, dynamo_messages, frames
from dynamo_xla.frontend import graph_breaks
from dynamo_xla.frontend.recompiles import MissHandler
from dynamo_xla.graph.fallback_reasons import FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.lowering.passes import recurrent


class DynamicHints(NamedTuple):
    """What a wrapper knows of the calls to come."""

    #: Patterns for Dynamo's names of ints that are never constants.
    symbolic: tuple[str, ...] = ()
    #: The least that Dynamo's recompile limit should be.
    graphs: int = 0


class Tracer(MissHandler):
    """Applies Dynamo's settings for the length of a trace only, so no other code sees them."""

    def __init__(
        self, history: History, hints: DynamicHints, *, whole_step: bool, full_graph: bool
    ) -> None:
        super().__init__()
        self._history, self._whole_step, self._full_graph = history, whole_step, full_graph
        self._call, self._hints = threading.local(), hints
        self._crashes: weakref.WeakKeyDictionary[Any, FallbackReason] = weakref.WeakKeyDictionary()

    def before_call(self, args: Any, kwargs: Any) -> None:
        if self._whole_step:  # an int passed to a training step is most likely its index
            given = [*enumerate(args), *kwargs.items()]
            self._call.ints = [key for key, value in given if type(value) is int]

    def past_the_limit(self, fallback: FallbackReason) -> None:
        self._history.calls += 1  # or it would be counted again, as a skipped frame
        super().past_the_limit(fallback)

    def trace(self, miss: frames.Miss) -> Any:
        settings = capturing.dynamo_settings(
            whole_step=self._whole_step, full_graph=self._full_graph
        )
        settings["recompile_limit"] = max(dynamo.config.recompile_limit, self._hints.graphs)
        symbolic = [*self._hints.symbolic]
        with (
            dynamo.config.patch(settings),
            recurrent.traced_as_scans(),
            contextlib.ExitStack() as stack,
        ):
            if self._whole_step:
                symbolic += [
                    re.escape(dynamo_messages.argument_expression(k)) for k in self._call.ints
                ]
                stack.enter_context(capturing.tracing_a_whole_step())
            if symbolic:
                stack.enter_context(capturing.symbolic_from_the_start(symbolic))
            try:
                return super().trace(miss)
            except Exception as error:
                self._call.error = id(error)
                raise

    def has_raised(self, error: Exception) -> bool:
        """Whether torch raised this error in a trace, so that none of the frame's code has run."""
        return getattr(self._call, "error", None) == id(error) and graph_breaks.is_torchs_fault(
            error
        )

    def __call__(self, miss: frames.Miss) -> Any:
        """If torch fails to trace a frame, run it in eager, which raises the user's own errors."""
        if miss.code not in self._crashes:
            try:
                return super().__call__(miss)
            except Exception as error:
                if self._whole_step or self._full_graph or not self.has_raised(error):
                    raise
                name = f"untraced: {dynamo_messages.original_name(miss.code.co_name)}"
                self._crashes[miss.code] = dataclasses.replace(
                    graph_breaks.from_crash(error), op=name
                )
        self.past_the_limit(self._crashes[miss.code])
        return miss.in_eager_this_time()
