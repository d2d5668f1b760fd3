"""Pointing a torch storage at other memory."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from_dlpack_capsule: Callable[[Any], torch.Tensor] = torch._C._from_dlpack

_CPU = torch.device("cpu")
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A StorageImpl holds at least a vtable, counts, a four-word pointer, a size, flags, an allocator.
_PROBED_WORDS = 10


def storage_at(pointer: int, nbytes: int) -> torch.UntypedStorage:
    """A storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(pointer, _CPU, nbytes)  # type: ignore[return-value]


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages. Every tensor that views either one follows."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or C++, view the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def cpp_holders(tensor: torch.Tensor) -> int:
    """References to the tensor from C++: views of it, autograd, DLPack exports."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int:
    """The count of in-place writes. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def make_resizable(storage: torch.UntypedStorage) -> bool:
    """Let a storage over foreign CPU memory grow like any other. Returns whether that worked.

    torch has no call for this, so the two fields are written where `_resize_fields` found them.
    On growing, torch copies to memory of its own and releases the foreign memory as usual.
    """
    fields = _resize_fields()
    if fields is None:
        return False
    flag_offset, allocator_offset, allocator = fields
    address = storage._cdata
    ctypes.c_size_t.from_address(address + allocator_offset).value = allocator
    ctypes.c_bool.from_address(address + flag_offset).value = True
    return True


@functools.cache
def _resize_fields() -> tuple[int, int, int] | None:
    """Find the `resizable` flag and the allocator by watching torch itself change them."""

    def snapshot(storage: torch.UntypedStorage) -> bytes:
        return ctypes.string_at(storage._cdata, _PROBED_WORDS * _WORD)

    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = torch.empty(64, dtype=torch.uint8, device=_CPU)
        storage = tensor.untyped_storage()
        resizable = snapshot(storage)
        tensor.numpy()
        fixed = snapshot(storage)
    flags = [i for i, pair in enumerate(zip(resizable, fixed, strict=True)) if pair == (1, 0)]
    if len(flags) != 1:
        return None
    # The allocator follows the flags closely, and a storage over foreign memory has none.
    foreign = storage_at(storage.data_ptr(), 64)
    ours, theirs = (memoryview(snapshot(each)).cast("P") for each in (storage, foreign))
    after_flags = range(flags[0] // _WORD + 1, _PROBED_WORDS)
    allocators = [word for word in after_flags if ours[word] and not theirs[word]]
    if len(allocators) != 1:
        return None
    return flags[0], allocators[0] * _WORD, ours[allocators[0]]
