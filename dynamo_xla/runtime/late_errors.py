"""Failures of data checks on a GPU. Reading one would make the host wait, so it is read later."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Unread:
    #: Waits for the execution, and gives what eager would have raised, if anything.
    error: Callable[[], Exception | None]
    #: Take back what the host has done in the belief that all went well.
    undo: list[Callable[[], None]] = field(default_factory=list)


class _OfThread(threading.local):
    """A thread's errors are its own. It has at most one unread, as each launch reads the last."""

    unread: Unread | None = None


of_thread = _OfThread()
#: Whether any thread has ever left one unread. It keeps other launches quick.
expected = False


def read_later(error: Callable[[], Exception | None]) -> None:
    global expected
    of_thread.unread, expected = Unread(error), True


def if_it_has_failed(undo: Callable[[], None]) -> None:
    """For this thread's last execution."""
    if of_thread.unread is not None:
        of_thread.unread.undo.append(undo)


def raise_unread() -> None:
    unread, of_thread.unread = of_thread.unread, None
    if unread is not None and (error := unread.error()) is not None:
        for undo in unread.undo:
            undo()
        error.add_note("An earlier call on the GPU met this. That call has updated nothing.")
        raise error
