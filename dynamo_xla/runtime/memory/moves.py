"""Moving a storage's memory: to an aligned address, or into a buffer that XLA can update."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import torch

from dynamo_xla.compat import storages
from dynamo_xla.runtime.memory import ownership
from dynamo_xla.runtime.memory.aliases import ALIGNMENT, Aliases

#: On a storage: the XLA array that owns its memory. It lives exactly as long as the storage.
_OWNER = "_xla_owner"
_SIGHTINGS = "_xla_sightings"
#: Below this size a copy per call is cheaper than a thorough look.
_WORTH_A_LOOK_BYTES = 1 << 16


def worth_moving(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that may move. A large storage that keeps coming back gets a thorough look at its
    second sighting, and again each time that count has grown eightfold."""
    quick, thorough = [], []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        sightings = getattr(storage, _SIGHTINGS, 0) + 1
        setattr(storage, _SIGHTINGS, sightings)
        due = sightings.bit_count() == 1 and sightings.bit_length() % 3 == 2
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if due and (is_weight or storage.nbytes() >= _WORTH_A_LOOK_BYTES):
            thorough.append(tensor)
        else:
            quick.append(tensor)
    found = ownership.movable(quick, thorough=False)
    return found + (ownership.movable(thorough, thorough=True) if thorough else [])


def is_misaligned(tensor: torch.Tensor) -> bool:
    """True where moving the storage would help: a slice of an aligned one is left alone."""
    return (
        tensor.data_ptr() % ALIGNMENT != 0
        and tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
    )


def realign(tensor: torch.Tensor) -> None:
    """Move a storage to aligned memory. No execution reads misaligned memory in place."""
    storage = tensor.untyped_storage()
    address, nbytes, mapped = storage.data_ptr(), storage.nbytes(), not storage.resizable()
    if address % ALIGNMENT == 0:
        return
    other = torch.UntypedStorage(nbytes, device="cpu")
    ctypes.memmove(other.data_ptr(), address, nbytes)
    storages.swap_memory(storage, other)
    if mapped:
        _drop_pages(address, nbytes)


def _drop_pages(address: int, nbytes: int) -> None:
    """One unused weight keeps a whole checkpoint mapped, and its pages would count twice."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def owner_of(tensor: torch.Tensor, shape: tuple[int, ...], dtype: Any) -> jax.Array | None:
    """The XLA array whose memory this tensor is, if there is one of that shape and dtype."""
    entry = getattr(tensor.untyped_storage(), _OWNER, None)
    if entry is None:
        return None
    array, address, held_shape, held_dtype = entry
    matches = address == tensor.data_ptr() and held_shape == shape and held_dtype is dtype
    return array if matches and not array.is_deleted() else None


def hand_to_xla(tensor: torch.Tensor, aliases: Aliases) -> Any:
    """Move a storage into a buffer that XLA owns. Returns what holds the memory that it left."""
    return point_at(tensor, aliases.copy_of(tensor.data_ptr()))


def point_at(tensor: torch.Tensor, array: jax.Array) -> Any:
    """Make `array` the owner of the tensor's memory; after an update in place, that is all."""
    storage, address = tensor.untyped_storage(), array.unsafe_buffer_pointer()
    previous = getattr(storage, _OWNER, None)
    other = None
    if address != storage.data_ptr():
        other = storages.storage_at(address, storage.nbytes())
        storages.make_resizable(other)
        storages.swap_memory(storage, other)
    setattr(storage, _OWNER, (array, address, array.shape, tensor.dtype))
    return other, previous
