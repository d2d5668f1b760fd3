"""Keeping an executable's scratch memory and results from being faulted in again on every call.

XLA:CPU allocates them anew each time. glibc learns to reuse a block that it sees freed, but only up
to 32 MB. This raises its two thresholds as it would itself without that cap.
"""

import ctypes
import mmap
import os
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt(3)
_GLIBCS_CAP, _OUR_CAP = 32 << 20, 512 << 20
_USERS_SETTINGS = "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))


class _Thresholds:
    """The largest needs so far. glibc's thresholds hold for the process, and only ever rise."""

    block = call = 1 << 20

    def raise_for(self, scratch: int, results: int) -> None:
        """Raise the thresholds for an executable.

        Larger results stay mapped, as they would fragment the heap.
        """
        block = max(self.block, scratch if scratch <= _OUR_CAP else 0)
        call = max(self.call, block, min(scratch + results, _OUR_CAP))
        if (block, call) == (self.block, self.call) or os.environ.keys() & _USERS_SETTINGS:
            return
        if platform.libc_ver()[0] == "glibc":
            self.block, self.call, mallopt = block, call, ctypes.CDLL(None).mallopt
            # Before 2.35, glibc refuses more than its cap.
            if mallopt(_MMAP_THRESHOLD, max(block + (1 << 20), _GLIBCS_CAP)):
                mallopt(_TRIM_THRESHOLD, 3 * max(call, _GLIBCS_CAP))


keep_for_reuse = _Thresholds().raise_for


def trim_heap() -> None:
    """Return freed memory to the system.

    Compiling and moving weights leave much that glibc would keep.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def zero_lazily(address: int, nbytes: int) -> None:
    """Zero memory from malloc. On Linux, whole pages take no room until they are written."""
    start = min(address + -address % mmap.PAGESIZE, address + nbytes)
    length = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(length)
    if sys.platform != "linux" or ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED):
        length = 0
    ctypes.memset(address, 0, start - address)
    ctypes.memset(start + length, 0, address + nbytes - start - length)


def try_allocating(nbytes: int) -> None:
    """Raise `MemoryError` unless malloc grants this much now. No page is touched."""
    block = _malloc(nbytes)
    if block is None:
        raise MemoryError
    _free(block)
