"""The callback through which Dynamo is asked to trace a frame that no graph fits yet."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dynamo import convert_frame as _convert_frame
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._guards import CompileContext

#: Dynamo traces one frame at a time, under this.
compile_lock = _convert_frame.compile_lock
#: Takes the frame's code, and the call that has Dynamo trace it. Returns Dynamo's verdict.
Around = Callable[[types.CodeType, Callable[[], Any]], Any]


class _Wrapped:
    def __init__(self, inner: Any, around: Around) -> None:
        # Dynamo follows this attribute to the backend, by which it tells whose a graph is.
        self._torchdynamo_orig_backend, self._around = inner, around

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        inner = self._torchdynamo_orig_backend
        return self._around(frame.f_code, lambda: inner(frame, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_torchdynamo_orig_backend"), name)


def compiled(function: Any, backend: Any, around: Around, *, one_graph: bool) -> Any:
    """As `torch.compile`, but each trace happens within `around`."""
    context = torch._dynamo.optimize(backend, nopython=one_graph)
    if hasattr(context, "callback"):  # not where the environment turns Dynamo off
        context.callback = _Wrapped(context.callback, around)
    return context(function)


def wrap_running_callback(make_around: Callable[[], Around]) -> None:
    """From within a backend: the later traces of this `torch.compile` happen within an `Around`."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _convert_frame.CatchErrorsWrapper.__call__.__code__:
        frame = frame.f_back
    callback = frame.f_locals["self"] if frame else None
    if callback and not isinstance(callback._torchdynamo_orig_backend, _Wrapped):
        callback._torchdynamo_orig_backend = _Wrapped(
            callback._torchdynamo_orig_backend, make_around()
        )


def graph_count(code: types.CodeType) -> int:
    """For all backends together."""
    return len(_eval_frame._debug_get_cache_entry_list(code))


def made_a_graph(verdict: Any) -> bool:
    return verdict.guarded_code is not None


def hit_the_limit(verdict: Any) -> bool:
    return verdict.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY


def in_eager_this_time() -> Any:
    """The verdict after which Dynamo asks again at the next call."""
    strategy = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def is_tracing() -> bool:
    """On this thread."""
    return CompileContext.try_get() is not None
