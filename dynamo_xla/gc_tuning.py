"""Collecting garbage less often while tracing, which makes millions of long-lived objects."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
_lock = threading.Lock()
#: For each block under way in any thread, the thresholds from before the first.
_saved: list[tuple[int, ...]] = []


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    with _lock:
        _saved.append(_saved[0] if _saved else gc.get_threshold())
        if 0 < _saved[0][0] < _ALLOCATIONS_BETWEEN_COLLECTIONS:
            gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        with _lock:
            before = _saved.pop()
            if not _saved:
                gc.set_threshold(*before)
