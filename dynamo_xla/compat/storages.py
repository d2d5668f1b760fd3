"""Pointing a torch storage at other memory."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from_dlpack_capsule: Callable[[Any], torch.Tensor] = torch._C._from_dlpack

_CPU = torch.device("cpu")
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A StorageImpl holds at least a vtable, counts, a four-word pointer, a size, flags, an allocator.
_PROBED_WORDS = 10
#: The address, the deleter and its context. The device follows, and then the size.
_POINTER_WORDS = 3


def storage_at(pointer: int, nbytes: int) -> torch.UntypedStorage:
    """A storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(pointer, _CPU, nbytes)  # type: ignore[return-value]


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


def can_move_memory() -> bool:
    """Whether `make_resizable` and `swap_memory` work on this torch."""
    return _fields() is not None


def make_resizable(storage: torch.UntypedStorage) -> bool:
    """Let a storage over foreign CPU memory grow like any other. Returns whether that worked.

    On growing, torch copies to memory of its own and releases the foreign memory as usual.
    """
    fields = _fields()
    if fields is not None:
        fields.make_resizable(storage)
    return fields is not None


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size. Every tensor that views either follows."""
    if own_swap := getattr(first, "_swap_data_ptr_", None):
        own_swap(second)
    else:
        fields = _fields()
        assert fields is not None, "ask can_move_memory() first"
        fields.swap(first, second)


@dataclass(frozen=True)
class _Fields:
    """Where a StorageImpl keeps what torch has no call to change, as offsets in bytes."""

    pointer: int
    resizable: int
    allocator: int
    cpu_allocator: int

    def make_resizable(self, storage: torch.UntypedStorage) -> None:
        address = storage._cdata
        ctypes.c_size_t.from_address(address + self.allocator).value = self.cpu_allocator
        ctypes.c_bool.from_address(address + self.resizable).value = True

    def swap(self, first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
        spans = (self.pointer, _POINTER_WORDS * _WORD), (self.resizable, 1), (self.allocator, _WORD)
        for offset, size in spans:
            one, other = (
                (ctypes.c_char * size).from_address(each._cdata + offset)
                for each in (first, second)
            )
            one.raw, other.raw = other.raw, one.raw


@functools.cache
def _fields() -> _Fields | None:
    """Find and verify the offsets of StorageImpl's fields.

    None if that fails on scratch storages.
    """
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        fields = _found_fields()
        return fields if fields is not None and _work(fields) else None


def _found_fields() -> _Fields | None:
    """Find the offsets without writing, by watching torch change the fields."""

    def snapshot(storage: torch.UntypedStorage) -> bytes:
        return ctypes.string_at(storage._cdata, _PROBED_WORDS * _WORD)

    tensor = torch.empty(64, dtype=torch.uint8, device=_CPU)
    storage = tensor.untyped_storage()
    resizable = snapshot(storage)
    tensor.numpy()
    changes = enumerate(zip(resizable, snapshot(storage), strict=True))
    flags = [offset for offset, pair in changes if pair == (1, 0)]
    foreign = storage_at(storage.data_ptr(), 64)
    ours, theirs = (memoryview(snapshot(each)).cast("P") for each in (storage, foreign))
    pointers = [word for word in range(_PROBED_WORDS) if theirs[word] == storage.data_ptr()]
    if len(flags) != 1 or len(pointers) != 1:
        return None
    # The allocator follows the flags closely, and a storage over foreign memory has none.
    after_flags = range(flags[0] // _WORD + 1, _PROBED_WORDS)
    allocators = [word for word in after_flags if ours[word] and not theirs[word]]
    # All else that two such storages differ in must lie in the pointer: its deleter and context.
    span = range(pointers[0], pointers[0] + _POINTER_WORDS)
    others = [word for word in range(span.stop, flags[0] // _WORD) if ours[word] != theirs[word]]
    if len(allocators) != 1 or ours[span.stop + 1] != 64 or any(w != span.stop for w in others):
        return None
    return _Fields(span.start * _WORD, flags[0], allocators[0] * _WORD, ours[allocators[0]])


def _work(fields: _Fields) -> bool:
    ones, twos = (torch.full((64,), n, dtype=torch.uint8, device=_CPU) for n in (1, 2))
    foreign = storage_at(twos.data_ptr(), 64)
    fields.make_resizable(foreign)
    fields.swap(ones.untyped_storage(), foreign)
    swapped = ones.data_ptr() == twos.data_ptr() and foreign[0] == 1
    return swapped and ones.untyped_storage().resizable() and ones.resize_(4096)[63].item() == 2
