"""Making compiles, executions and interruptions visible, and refusable."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from dynamo_xla import counters, environment
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.executable import Executable
from dynamo_xla.graph.inputs import Cause, Interruption
from dynamo_xla.notices import warn_once
from dynamo_xla.user_code import calling_frames

if TYPE_CHECKING:
    from dynamo_xla.graph.segment import Segment

log = logging.getLogger("dynamo_xla")
_MAX_FRAMES = 8

#: Empty unless something watches executions; the only thing that a plain call looks at.
active: list[object] = []
_LOGGING = object()


class Listener(Protocol):
    def executed(self, segment: "Segment", executable: Executable, args: Any) -> None: ...

    def interrupted(self, interruption: Interruption) -> None: ...


class _PerThread(threading.local):
    allowed = True
    listener: Listener | None = None


_thread = _PerThread()


@contextlib.contextmanager
def _watching(name: str, value: object) -> Iterator[None]:
    previous, token = getattr(_thread, name), object()
    setattr(_thread, name, value)
    active.append(token)
    try:
        yield
    finally:
        active.remove(token)
        setattr(_thread, name, previous)


def allow_execution(allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Within `allow_execution(False)`, anything that forces an execution early raises.

    That is a value read, a graph break, a fallback or an eager-mode op. A compiled function's
    normal end and its backward pass are allowed. The setting is per thread, and nests.
    """
    return _watching("allowed", allowed)


def listening(listener: Listener | None) -> contextlib.AbstractContextManager[None]:
    return _watching("listener", listener)


def debug_level() -> int:
    level = environment.integer(0, "DYNAMO_XLA_DEBUG_LEVEL", "PT_XLA_DEBUG_LEVEL")
    if (level >= 2) != (_LOGGING in active):
        (active.append if level >= 2 else active.remove)(_LOGGING)
    return level


def _emit(text: str) -> None:
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stderr))
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.info("%s", text)


def _analysis(title: str, facts: dict[str, object]) -> str:
    lines = [f"  {name}: {fact}" for name, fact in facts.items() if fact]
    frames = [f"    {frame}" for frame in calling_frames()[-_MAX_FRAMES:]]
    return "\n".join([title, *lines, "  Called from:", *frames])


def _facts(segment: "Segment") -> dict[str, object]:
    return {
        "Cause": segment.cause,
        "Because": segment.ended_by,
        "Graph": f"{segment.name}, hash {segment.fingerprint[:16]}",
        "Inputs": str(segment.input_count),
        "Outputs": str(segment.output_count),
    }


def compiled(segment: "Segment", executable: Executable, change: str | None) -> None:
    if debug_level() < 1:
        return
    memory = executable.loaded.get_compiled_memory_stats()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    extra = {
        "What changed": change,
        "Time": f"{executable.seconds:.3f} s" + " (from the disk cache)" * executable.from_disk,
        "Memory": "{:,} bytes of inputs, {:,} of outputs, {:,} of scratch".format(*sizes),
    }
    _emit(_analysis("Compilation Analysis", _facts(segment) | extra))


def executing(segment: "Segment", executable: Executable, args: Any) -> None:
    if not _thread.allowed and segment.cause not in (Cause.END, Cause.BACKWARD):
        _refuse(_facts(segment), segment.ended_by)
    if _thread.listener is not None:
        _thread.listener.executed(segment, executable, args)
    if _LOGGING in active:
        _emit(_analysis("Execution Analysis", _facts(segment)))


def check_allowed(interruption: Interruption) -> None:
    if not _thread.allowed:
        _refuse({"Cause": interruption.cause, "Because": interruption}, interruption)


def tell_listener(interruption: Interruption) -> None:
    if _thread.listener is not None and interruption.where is None:
        _thread.listener.interrupted(interruption)  # the pieces report the ones with a line


def interrupted(interruption: Interruption, *, counted: bool = True) -> None:
    """Called each time that eager takes over."""
    if active:
        check_allowed(interruption)
        if _thread.listener is not None:
            _thread.listener.interrupted(interruption)
            return
    if interruption.op is not None:
        counters.eager.fallbacks[interruption.op] += counted
        warn_once(("fallback", interruption.op), f"{interruption}. {interruption.fix}")


def _refuse(facts: dict[str, object], interruption: Interruption | None) -> None:
    analysis = _analysis("Execution Analysis", facts | {"Fix": interruption and interruption.fix})
    raise GraphBreakError(f"An execution was forced inside allow_execution(False).\n{analysis}")
