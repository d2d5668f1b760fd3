"""Replacing an attribute of a library for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute within a block.

    Raises AttributeError if it is missing, so no patch misses silently.
    """
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None
