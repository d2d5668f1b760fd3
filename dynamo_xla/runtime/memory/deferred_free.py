"""Freeing the memory that a storage has left, once no other thread can be reading it.

A thread inside one of torch's kernels holds the bare address, and nothing says of which tensor.
So the memory waits until each thread that was busy has left the call that it was in.
"""

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from dynamo_xla.user_code import TORCH_FOLDER

#: A running frame, and the instruction that it is at.
_Position = tuple[int, int]
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
#: Functions of the standard library in which a thread only waits for work.
_WAITS = {"wait", "select", "poll", "accept", "get", "join", "_worker", "_wait_for_tstate_lock"}
#: Parts of Linux's names for waits that none of torch's kernels enters.
_KERNEL_WAITS = ("poll", "select", "nanosleep")


class DeferredFree:
    def __init__(self) -> None:
        #: An item for each execution under way on any thread. Appending is atomic.
        self.executions: list[None] = []
        self.waiting: list[tuple[set[_Position], Any, Callable[[], None] | None]] = []
        self._lock, self._calls = threading.Lock(), 0

    def free_when_safe(
        self, memory: Any, *, own_executions: int, then: Callable[[], None] | None = None
    ) -> None:
        """Drop the reference to `memory` and call `then`, now if that is safe."""
        busy = set(_busy_positions())
        if busy or len(self.executions) > own_executions:
            with self._lock:
                self.waiting.append((busy, memory, then))
                self._calls = 0
        elif then is not None:
            then()

    def release(self) -> None:
        """Free what is now safe. Checks back off exponentially, as a thread may never move on."""
        if self.executions:
            return
        with self._lock:
            self._calls += 1
            if self._calls.bit_count() != 1 and self._calls % 256:
                return
            now = {_position(each) for top in _other_threads().values() for each in _stack(top)}
            done = [entry for entry in self.waiting if now.isdisjoint(entry[0])]
            self.waiting = [entry for entry in self.waiting if not now.isdisjoint(entry[0])]
        for _, _, then in done:
            if then is not None:
                then()


#: One for the process, since an execution on any device may read host memory.
host_memory = DeferredFree()


def _other_threads() -> dict[int, FrameType]:
    return {
        ident: top for ident, top in sys._current_frames().items() if ident != threading.get_ident()
    }


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _position(frame: FrameType) -> _Position:
    return id(frame), frame.f_lasti


def _busy_positions() -> Iterator[_Position]:
    for ident, top in _other_threads().items():
        if not _is_idle(ident, top):
            yield _position(top)
        # `torch.save` keeps an address while it calls a file's `write`, which may wait.
        in_torch = (f for f in _stack(top) if f.f_code.co_filename.startswith(TORCH_FOLDER))
        if (innermost := next(in_torch, None)) is not None:
            yield _position(innermost)


def _is_idle(ident: int, top: FrameType) -> bool:
    file = top.f_code.co_filename
    if (
        file.startswith(_STANDARD_FOLDER)
        and "-packages" not in file
        and top.f_code.co_name in _WAITS
    ):
        return True
    native = next((t.native_id for t in threading.enumerate() if t.ident == ident), None)
    try:
        wait = Path(f"/proc/self/task/{native}/wchan").read_text()
    except OSError:
        return False
    return any(part in wait for part in _KERNEL_WAITS)
