"""Making the kernels that an executable calls known to XLA, from LLVM or from the disk cache."""

import re
import threading
from collections.abc import Iterable

from dynamo_xla.compiling import disk_cache
from dynamo_xla.kernels import codegen, ffi, isa, launch

_CALL = re.compile(rf"custom_call @({re.escape(launch.PREFIX)}\w+\.\w+)")
_lock = threading.Lock()
#: The object file of each kernel that XLA knows.
_registered: dict[str, bytes] = {}


def called_in(stablehlo: str) -> list[str]:
    return sorted(set(_CALL.findall(stablehlo)))


def provide(names: Iterable[str]) -> bool:
    """Register these kernels, and keep them on disk.

    False if one is not on disk, and this process has not traced it either.
    """
    with _lock:
        return all(map(_provide, names))


def _provide(name: str) -> bool:
    key = disk_cache.key_for(name)
    if name in _registered and disk_cache.touch(key, disk_cache.KERNEL):
        return True
    stored, variant = disk_cache.load(key, disk_cache.KERNEL), launch.variants.get(name)
    if name not in _registered:
        if stored is not None:
            code = stored[1]
        elif variant is not None:
            code = codegen.object_file(variant.module(), variant.isa)
        else:
            return False
        ffi.register(name, codegen.address_of(ffi.HANDLER, code, isa.current()))
        _registered[name] = code
    if stored is None:
        disk_cache.store(key, name, _registered[name], disk_cache.KERNEL)
    return True
