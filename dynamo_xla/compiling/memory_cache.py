"""What has been compiled, kept in memory within bounds. The least recently used goes first."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from dynamo_xla import environment
from dynamo_xla.compiling import room
from dynamo_xla.executable import Executable

_DEFAULT_MAX_EXECUTABLES = 512
#: However short of room, a function in several pieces must not compile at every call.
_ALWAYS_ROOM_FOR = 8


class Cached(Protocol):
    last_used: int
    device: Any
    executable: Executable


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
    oldest_first = sorted(
        ((shelf, key) for shelf in _shelves for key in shelf),
        key=lambda place: place[0][place[1]].last_used,
    )
    for shelf, key in [(s, key) for s, key in oldest_first if s[key].device is device][:-limit]:
        del shelf[key]
    kept = [(shelf, key) for shelf, key in oldest_first if key in shelf]
    size = sum(_bytes_of(shelf[key]) for shelf, key in kept)
    for shelf, key in kept[:-_ALWAYS_ROOM_FOR]:
        if size <= room.bytes_allowed() and room.mappings_in_use() <= room.mappings_allowed():
            break
        size -= _bytes_of(shelf.pop(key))


def _bytes_of(entry: Cached) -> int:
    return entry.executable.serialised_bytes * room.BYTES_PER_SERIALISED_BYTE


def count() -> int:
    with _lock:
        return sum(map(len, _shelves))
