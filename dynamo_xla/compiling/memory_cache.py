"""What has been compiled, kept in memory under one bound. The least recently used goes first."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from dynamo_xla import environment

_DEFAULT_MAX_EXECUTABLES = 512


class Cached(Protocol):
    last_used: int
    device: Any


Entry = TypeVar("Entry", bound=Cached)
_clock = itertools.count()
_lock = threading.Lock()


class Shelf(dict[Hashable, Any]):
    """One graph's part of the cache. It dies with the graph."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def hit(self, key: Hashable) -> Any:
        """None on a miss. Takes no lock."""
        entry = self.get(key)
        if entry is not None:
            entry.last_used = next(_clock)
        return entry

    def fill(self, key: Hashable, build: Callable[[], Entry]) -> Entry:
        """Threads that miss the same key wait for one build, and block no other."""
        with _lock:
            turn = _building.setdefault((id(self), key), threading.RLock())
        with turn:
            entry = self.get(key)
            if entry is None:
                entry = build()
                entry.last_used = next(_clock)
                with _lock:
                    self[key] = entry
                    _shelves.add(self)
                    _evict(entry.device)
            return entry


_shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()
_building: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _evict(device: Any) -> None:
    limit = environment.integer(_DEFAULT_MAX_EXECUTABLES, "DYNAMO_XLA_MAX_EXECUTABLES", minimum=1)
    entries = [(shelf, key) for shelf in _shelves for key in shelf if shelf[key].device is device]
    entries.sort(key=lambda entry: entry[0][entry[1]].last_used)
    for shelf, key in entries[:-limit]:
        del shelf[key]


def count() -> int:
    with _lock:
        return sum(map(len, _shelves))
