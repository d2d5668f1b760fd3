"""Holding Ctrl-C back while state is half-updated."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_holding = False
_installed = False


@contextlib.contextmanager
def held_from_first_update() -> Iterator[None]:
    """Ctrl-C works as usual until `updating()` is called, and then waits for the block's end."""
    global _holding, _installed
    previous = None if _installed or not _on_main_thread() else signal.getsignal(signal.SIGINT)
    if not callable(previous):
        yield
        return
    pending: list[tuple[int, Any]] = []

    def handle(number: int, frame: Any) -> None:
        if _holding:
            pending.append((number, frame))
        else:
            previous(number, frame)

    try:
        _holding, _installed = False, True
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        _installed = False
        signal.signal(signal.SIGINT, previous)
        if pending:
            previous(*pending[0])


def updating() -> None:
    global _holding
    if _on_main_thread():
        _holding = True


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
