"""The callback through which Dynamo is asked to trace a frame that no graph fits yet."""

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dynamo import convert_frame as _convert_frame
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._guards import CompileContext

#: Dynamo traces one frame at a time, under this.
compile_lock = _convert_frame.compile_lock
#: Why an entry that only repeats another graph never matches.
TWIN = "a twin of another graph"
_ALIASED = "its inputs share memory as they did"


class Miss:
    """A frame that Dynamo has no graph for.

    Its methods give the results that Dynamo's callback may return.
    """

    def __init__(self, callback: Any, frame: Any, args: Any, kwargs: Any) -> None:
        self._callback, self._frame, self._arguments = callback, frame, (args, kwargs)
        self.code: types.CodeType = frame.f_code

    def trace(self) -> Any:
        args, kwargs = self._arguments
        return self._callback(self._frame, *args, **kwargs)

    def graph_counts(self) -> tuple[int, int]:
        """How many of the code's graphs are this backend's, and how many are not."""
        own = len(self._own_entries())
        return own, len(_eval_frame._debug_get_cache_entry_list(self.code)) - own

    def _own_entries(self) -> list[Any]:
        backend = self._callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        return [
            entry
            for entry in _eval_frame._debug_get_cache_entry_list(self.code)
            if entry.backend == backend and not _is_twin(entry)
        ]

    def graph_made_meanwhile(self) -> Any | None:
        """Reuse a graph that another thread traced while this one waited for the lock, if there is
        one.
        """
        for entry in self._own_entries():
            is_live = not isinstance(entry.guard_manager, DeletedGuardManagerWrapper)
            if is_live and entry.guard_manager.check(self._frame.f_locals):
                # Dynamo always caches returned code, so this duplicate gets a guard that fails.
                guards: Any = DeletedGuardManagerWrapper(TWIN)
                guards.root.add_lambda_guard(lambda _: False, [TWIN], None)
                guards.diff_guard_root = guards.root
                return wrap_guarded_code(GuardedCode(entry.code, guards, entry.compile_id))
        return None

    @staticmethod
    def in_eager_this_time() -> Any:
        """Tell Dynamo to run the frame in eager, and to ask again at the next call."""
        strategy = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)
        return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def _is_twin(entry: Any) -> bool:
    return getattr(entry.guard_manager, "invalidation_reason", None) == TWIN


Around = Callable[[Miss], Any]


class _Wrapped:
    def __init__(self, inner: Any, around: Around) -> None:
        # Dynamo follows this attribute to the backend, by which it tells whose a graph is.
        self._torchdynamo_orig_backend, self._around = inner, around

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        return self._around(Miss(self._torchdynamo_orig_backend, frame, args, kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchdynamo_orig_backend, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copy as Dynamo's plain callback. The copy is wrapped again when it calls the backend."""
        return operator.getitem, ([self._torchdynamo_orig_backend], 0)


def compiled(function: Any, backend: Any, around: Around, *, one_graph: bool) -> Any:
    """As `torch.compile`, but each trace happens within `around`."""
    context = torch._dynamo.optimize(backend, nopython=one_graph)
    if hasattr(context, "callback"):  # not where the environment turns Dynamo off
        context.callback = _Wrapped(context.callback, around)
    return context(function)


def wrap_running_callback(make_around: Callable[[], Around]) -> None:
    """Wrap the callback of the `torch.compile` that is calling the backend, for later traces."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _convert_frame.CatchErrorsWrapper.__call__.__code__:
        frame = frame.f_back
    callback = frame.f_locals["self"] if frame else None
    if callback and not isinstance(callback._torchdynamo_orig_backend, _Wrapped):
        callback._torchdynamo_orig_backend = _Wrapped(
            callback._torchdynamo_orig_backend, make_around()
        )


def invalidator(code: types.CodeType | None) -> Callable[[], None]:
    """From within a backend: return a function that makes Dynamo drop the graph being compiled."""
    compile_id = CompileContext.current_compile_id()

    def invalidate() -> None:
        with compile_lock:
            for entry in _eval_frame._debug_get_cache_entry_list(code) if code else ():
                if entry.compile_id == compile_id:
                    entry.guard_manager.root.add_lambda_guard(lambda _: False, [_ALIASED], None)

    return invalidate


def hit_the_limit(verdict: Any) -> bool:
    return verdict.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY


def is_tracing() -> bool:
    """Whether Dynamo is tracing on this thread."""
    return CompileContext.try_get() is not None
