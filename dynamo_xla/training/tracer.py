"""The conditions under which Dynamo traces for `dynamo_xla.compile`."""

import contextlib
import functools
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

from dynamo_xla.compat import capturing, dynamo, frames, wording
from dynamo_xla.frontend.recompile_limit import LimitWatch


class Tracer:
    """A `frames.Around`. Its settings hold only during a trace, so no other code sees them."""

    def __init__(self, *, whole_step: bool, full_graph: bool) -> None:
        self._whole_step, self._full_graph = whole_step, full_graph
        self._watch = LimitWatch()
        self._own_graphs: weakref.WeakKeyDictionary[types.CodeType, int] = (
            weakref.WeakKeyDictionary()
        )
        self._tracing: list[int] = []
        self._call = threading.local()

    def before_call(self, args: Any, kwargs: Any) -> None:
        # A graph that another thread is tracing may well fit, and would be traced again.
        while self._tracing and not frames.is_tracing():
            time.sleep(0.002)
        if self._whole_step:  # an int passed to a training step is most likely its index
            given = [*enumerate(args), *kwargs.items()]
            self._call.ints = [key for key, value in given if type(value) is int]

    def __call__(self, code: types.CodeType, trace: Callable[[], Any]) -> Any:
        return self._watch(code, functools.partial(self._trace, code, trace))

    def _trace(self, code: types.CodeType, trace: Callable[[], Any]) -> Any:
        seen = frames.graph_count(code)
        try:
            self._tracing.append(0)
            with frames.compile_lock, contextlib.ExitStack() as stack:
                graphs = frames.graph_count(code)
                own = min(self._own_graphs.get(code, 0), graphs)
                self._apply_settings(stack, others=graphs - own)
                verdict = trace()
                # One that waited for another thread's may be its twin, and does not count.
                self._own_graphs[code] = own + (frames.made_a_graph(verdict) and graphs == seen)
                return verdict
        finally:
            self._tracing.pop()

    def _apply_settings(self, stack: contextlib.ExitStack, others: int) -> None:
        settings = capturing.dynamo_settings(
            whole_step=self._whole_step, full_graph=self._full_graph
        )
        # Each wrapper has the whole limit to itself. torch's `isolate_recompiles` would do that,
        # but it is one switch for all threads, and older versions lack it.
        settings["recompile_limit"] = dynamo.config.recompile_limit + others
        stack.enter_context(dynamo.config.patch(settings))
        if self._whole_step:
            ints = map(wording.argument_expression, self._call.ints)
            stack.enter_context(capturing.symbolic_from_the_start(ints))
            stack.enter_context(capturing.tracing_a_whole_step())
