"""Warnings that are given once per cause."""

import warnings
from collections.abc import Hashable

from dynamo_xla.errors import XlaWarning

_MAX_REMEMBERED = 4096
_given: set[Hashable] = set()


def warn_once(cause: Hashable, message: str) -> None:
    if cause not in _given and len(_given) < _MAX_REMEMBERED:
        _given.add(cause)
        warnings.warn(f"dynamo-xla: {message}", XlaWarning, stacklevel=2)


def forget() -> None:
    _given.clear()
