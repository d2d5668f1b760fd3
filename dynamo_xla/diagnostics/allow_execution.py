"""Refusing executions that a value read, a break or a fallback forces early."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from dynamo_xla.diagnostics.analysis import analysis, facts_of
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.executable import Executable
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.segment import Segment

_allowed = ContextVar("dynamo_xla_allows_execution", default=True)


@contextlib.contextmanager
def allow_execution(allowed: bool) -> Iterator[None]:
    """Within `allow_execution(False)`, anything that forces an execution early raises.

    That is a value read, a graph break, a fallback or an eager-mode op. A compiled function's
    normal end and its backward pass are allowed. The setting is per thread, and nests.
    """
    token = _allowed.set(allowed)
    try:
        with events.executing.heard_by(_executing), events.about_to_fall_back.heard_by(_leaving):
            yield
    finally:
        _allowed.reset(token)


def _executing(segment: Segment, executable: Executable, args: Any) -> None:
    if not _allowed.get() and segment.cause not in (Cause.END, Cause.BACKWARD):
        _refuse(facts_of(segment), segment.ended_by)


def _leaving(fallback: FallbackReason) -> None:
    if not _allowed.get():
        _refuse({"Cause": fallback.cause, "Because": fallback}, fallback)


def _refuse(facts: dict[str, object], fallback: FallbackReason | None) -> None:
    text = analysis("Execution Analysis", facts | {"Fix": fallback and fallback.fix})
    raise GraphBreakError(f"An execution was forced inside allow_execution(False).\n{text}")
