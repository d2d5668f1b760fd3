"""Where the wait for a first answer goes. Each stage is timed, and shown on a terminal."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal

from dynamo_xla import metrics, progress

Kind = Literal["tracing", "lowering", "compile", "loading"]


class _Clock(threading.local):
    """One thread's stages, the innermost last. Only that one is charged."""

    def __init__(self) -> None:
        self.stages: list[Kind] = []
        self.since = 0.0

    def charge(self) -> None:
        now = time.perf_counter()
        if self.stages:
            counter = f"{self.stages[-1]}_seconds"
            setattr(metrics.total, counter, getattr(metrics.total, counter) + now - self.since)
        self.since = now


_clock = _Clock()


@contextlib.contextmanager
def stage(kind: Kind, name: str) -> Iterator[None]:
    _clock.charge()
    _clock.stages.append(kind)
    try:
        with progress.stage(f"{'compiling' if kind == 'compile' else kind} {name}"):
            yield
    finally:
        _clock.charge()
        _clock.stages.pop()
