"""On a terminal, a line that says what a long compile is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS, _TICK_SECONDS = 3.0, 0.5
_CLEAR_LINE = "\r\x1b[K"

#: What is under way in any thread, in the order of starting, and since when.
_stages: dict[object, tuple[str, float]] = {}
_lock = threading.Lock()
_finished = threading.Event()
_is_shown = False


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    global _finished, _is_shown
    key = object()
    with _lock:
        if not _stages:
            _finished = threading.Event()
            threading.Thread(target=_show, args=(_finished,), daemon=True).start()
        # A name is the user's text: it must not steer the terminal.
        _stages[key] = "".join(filter(str.isprintable, description))[:60], time.monotonic()
    try:
        yield
    finally:
        with _lock:
            del _stages[key]
            if not _stages:
                _finished.set()
                print(_CLEAR_LINE * _is_shown, end="", file=sys.stderr, flush=True)
                _is_shown = False


def _show(finished: threading.Event) -> None:
    global _is_shown
    finished.wait(_QUIET_SECONDS)
    while True:
        with _lock:
            if finished.is_set():
                return
            description, started = next(reversed(_stages.values()))
            line = f"dynamo-xla: {description} ({time.monotonic() - started:.0f} s)"
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            _is_shown = True
        finished.wait(_TICK_SECONDS)
