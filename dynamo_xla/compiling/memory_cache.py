"""The in-memory cache of executables, within limits on their count, memory and mappings."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from dynamo_xla import environment
from dynamo_xla.executable import Executable

#: A loaded executable takes about this many times its serialised size: XLA keeps its HLO.
BYTES_PER_SERIALISED_BYTE = 20
#: Each kernel takes three mappings, and the process crashes when it can get no more.
_SHARE_OF_MAPPINGS = 3 / 4
_SHARE_OF_MEMORY = 1 / 4


def _number_in(path: str) -> float:
    """Read a limit from a file. It is infinity where the system has no such limit."""
    try:
        return int(Path(path).read_text())
    except (OSError, ValueError):
        return float("inf")


@functools.cache
def max_mappings() -> float:
    return _number_in("/proc/sys/vm/max_map_count") * _SHARE_OF_MAPPINGS


def mappings_in_use() -> int:
    """The process's count of memory mappings. Without Linux's `/proc` there is no limit on it."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


@functools.cache
def max_bytes() -> float:
    cgroups = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    limits = [*map(_number_in, cgroups)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits) * _SHARE_OF_MEMORY


_DEFAULT_MAX_EXECUTABLES = 512
#: However short of room, a function in several pieces must not compile at every call.
_MIN_ENTRIES = 8


class Cached(Protocol):
    last_used: int
    device: Any
    executable: Executable


Entry = TypeVar("Entry", bound=Cached)
_clock = itertools.count()
_lock = threading.Lock()


class ExecutableCache(dict[Hashable, Any]):
    """One graph's part of the cache. It dies with the graph."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def hit(self, key: Hashable) -> Any:
        """Look an entry up without a lock. None on a miss."""
        entry = self.get(key)
        if entry is not None:
            entry.last_used = next(_clock)
        return entry

    def fill(self, key: Hashable, build: Callable[[], Entry]) -> Entry:
        """Build an entry that is missing.

        Threads that miss the same key wait for one build, and block no other.
        """
        with _lock:
            turn = _building.setdefault((id(self), key), threading.RLock())
        with turn:
            entry = self.get(key)
            if entry is None:
                entry = build()
                entry.last_used = next(_clock)
                with _lock:
                    self[key] = entry
                    _caches.add(self)
                    _evict(entry.device)
            return entry


_caches: weakref.WeakSet[ExecutableCache] = weakref.WeakSet()
_building: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _evict(device: Any) -> None:
    limit = environment.integer(_DEFAULT_MAX_EXECUTABLES, "DYNAMO_XLA_MAX_EXECUTABLES", minimum=1)
    oldest_first = sorted(
        ((cache, key) for cache in _caches for key in cache),
        key=lambda place: place[0][place[1]].last_used,
    )
    for cache, key in [(s, key) for s, key in oldest_first if s[key].device is device][:-limit]:
        del cache[key]
    kept = [(cache, key) for cache, key in oldest_first if key in cache]
    size = sum(_bytes_of(cache[key]) for cache, key in kept)
    for cache, key in kept[:-_MIN_ENTRIES]:
        if size <= max_bytes() and mappings_in_use() <= max_mappings():
            break
        size -= _bytes_of(cache.pop(key))


def _bytes_of(entry: Cached) -> int:
    return entry.executable.serialised_bytes * BYTES_PER_SERIALISED_BYTE


def count() -> int:
    with _lock:
        return sum(map(len, _caches))
