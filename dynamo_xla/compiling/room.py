"""How much of what really runs out is left for executables: mappings and memory."""

import functools
import os
from pathlib import Path

#: A loaded executable takes about this many times its serialised size: XLA keeps its HLO.
BYTES_PER_SERIALISED_BYTE = 20
#: Each kernel takes three mappings, and the process crashes when it can get no more.
_SHARE_OF_MAPPINGS = 3 / 4
_SHARE_OF_MEMORY = 1 / 4


def _number_in(path: str) -> float:
    """Infinity where the system has no such limit."""
    try:
        return int(Path(path).read_text())
    except (OSError, ValueError):
        return float("inf")


@functools.cache
def mappings_allowed() -> float:
    return _number_in("/proc/sys/vm/max_map_count") * _SHARE_OF_MAPPINGS


def mappings_in_use() -> int:
    """By the whole process. Without Linux's `/proc` there is no such limit either."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


@functools.cache
def bytes_allowed() -> float:
    cgroups = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    limits = [*map(_number_in, cgroups)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits) * _SHARE_OF_MEMORY
