"""Holding signals back while Python's handlers for them would do harm.

A handler runs between any two lines of the main thread. There it may find state half updated, be
traced by Dynamo as if it were part of the function, or have its exception swallowed by a guard.
"""

import _signal  # type: ignore[import-not-found]  # as `signal`, without its slow enums
import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from dynamo_xla.compat import dynamo, frames, modes

_NUMBERS = sorted(_signal.valid_signals(), reverse=True)  # Ctrl-C's is then put back nearly last
_users_handlers: dict[int, Callable[[int, Any], Any]] = {}
_pending: list[tuple[int, FrameType | None]] = []
_holding = _compiling = _updated = False


@dynamo.untraced
def _handle(number: int, frame: FrameType | None) -> None:
    _pending.append((number, frame))
    if not _holding or (not _updated and (_compiling or frames.is_tracing())):
        with modes.no_dispatch_modes():
            _deliver()


def _deliver() -> None:
    if _pending:
        number, frame = _pending.pop(0)
        try:
            _users_handlers[number](number, frame)
        finally:
            _deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defer signal handlers to the block's end.

    They run during a compile, if nothing has been updated yet.
    """
    global _holding, _updated
    if _holding or not _on_main_thread():
        yield
        return
    handlers = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
    caught = {number: handler for number, handler in handlers if callable(handler)}
    try:
        _holding, _updated = True, False
        for number, handler in caught.items():
            if handler is not _handle:  # an exception may have cut the last block's end short
                _users_handlers[number] = handler
                _signal.signal(number, _handle)
        yield
    finally:
        try:
            for number in caught:
                if _signal.getsignal(number) is _handle:
                    _signal.signal(number, _users_handlers[number])
        finally:
            _holding = False
            _deliver()


@contextlib.contextmanager
def let_through() -> Iterator[None]:
    """Let signals through during a compile, which is long and changes no state."""
    global _compiling
    if _compiling or (_updated and _holding) or not _on_main_thread():
        yield
        return
    try:
        _compiling = True
        _deliver()
        yield
    finally:
        _compiling = False


def updating() -> None:
    """Block signals from here to the end of `held`."""
    global _updated
    if _on_main_thread():
        _updated = True
