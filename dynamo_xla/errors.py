"""The errors that users see, and warnings that are given once per cause."""

import warnings
from collections.abc import Hashable


class GraphBreakError(RuntimeError):
    """Code that had to run as one XLA execution cannot. Names the line, the cause and a fix."""


class LoweringError(RuntimeError):
    """A rule failed while it built the XLA program. This is never turned into a fallback."""


class OutOfBounds(IndexError, RuntimeError):
    """For ops where eager raises either of these, depending on the kernel that it picks."""


class XlaWarning(UserWarning):
    """Something runs correctly, but in eager or more slowly than it could."""


_MAX_REMEMBERED = 4096
_given: set[Hashable] = set()


def warn_once(cause: Hashable, message: str) -> None:
    if cause not in _given and len(_given) < _MAX_REMEMBERED:
        _given.add(cause)
        warnings.warn(f"dynamo-xla: {message}", XlaWarning, stacklevel=2)


def forget_warnings() -> None:
    _given.clear()
