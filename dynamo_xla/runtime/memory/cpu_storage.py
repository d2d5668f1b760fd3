"""Moving a CPU storage's memory: to an aligned address, or into a buffer that XLA can update.

A storage may move if its memory is torch's own or a checkpoint's, and the tensors in hand are all
that hold it. Any other holder might be a NumPy array or a DLPack export, which keeps the address.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import torch

from dynamo_xla.compat import storages
from dynamo_xla.runtime.memory.aliases import ALIGNMENT, Aliases
from dynamo_xla.runtime.memory.deferred_free import host_memory
from dynamo_xla.runtime.storage_state import Owner, state_of

#: Below this size a copy per call is cheaper than a look at the process's mappings.
_WORTH_A_LOOK_BYTES = 1 << 16

_PRIVATE_FILE_MAPPING = re.compile(r"^(\w+)-(\w+) rw-p \S+ \S+ \d+ +(/.*)$", re.M)

_FOREIGN = (
    "because its memory is shared or held outside torch (NumPy, DLPack) and XLA cannot use it in "
    "place. Replace it with a `.clone()` to avoid that"
)
_HELD = (
    "for as long as something else holds its memory: a `state_dict()`, a view, or a NumPy array. "
    "Delete or clone that until the next call, and XLA can use the memory in place for good"
)
_UNKNOWN_TORCH = "because dynamo-xla cannot move memory on this version of torch"


def why_not_movable(tensors: Sequence[torch.Tensor], *, is_weight: bool) -> str | None:
    """Why the one storage of these tensors must stay where it is, or None if it may move."""
    storage = tensors[0].untyped_storage()
    if not storages.can_move_memory():
        return _UNKNOWN_TORCH
    # `from_numpy`, `frombuffer`, DLPack imports and `.numpy()` all leave a storage fixed.
    if storage.is_shared() or not (storage.resizable() or _is_from_checkpoint(storage, is_weight)):
        return _FOREIGN
    return None if are_sole_holders(tensors) else _HELD


def are_sole_holders(tensors: Sequence[torch.Tensor]) -> bool:
    known = {id(tensor): tensor for tensor in tensors}
    bases = [base for t in known.values() if (base := storages.view_base(t)) is not None]
    known |= {id(base): base for base in bases}
    views = Counter(map(id, bases))
    # DLPack holds a tensor from C++, as a view holds its base. It refuses ones that need grad.
    return storages.tensors_on(tensors[0].untyped_storage()) == len(known) and all(
        tensor.requires_grad or storages.cpp_holders(tensor) <= views[key]
        for key, tensor in known.items()
    )


def _is_from_checkpoint(storage: torch.UntypedStorage, is_weight: bool) -> bool:
    state = state_of(storage)
    recurs = state.was_seen and storage.nbytes() >= _WORTH_A_LOOK_BYTES
    if state.from_checkpoint is None and (is_weight or recurs):
        state.from_checkpoint = _in_checkpoint_mapping(storage.data_ptr())
    state.was_seen = True
    return bool(state.from_checkpoint)


def _in_checkpoint_mapping(address: int) -> bool:
    """Whether an address is in a private mapping of a safetensors file, whose writes reach nobody
    else.
    """
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        for start, end, path in _PRIVATE_FILE_MAPPING.findall(maps):
            if int(start, 16) <= address < int(end, 16):
                path = path.removesuffix(" (deleted)")
                return path.endswith(".safetensors") or _starts_like_safetensors(path)
    return False


def _starts_like_safetensors(path: str) -> bool:
    """Recognise a safetensors file by its header. The Hugging Face cache names files by hash."""
    try:
        with open(path, "rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False


def is_misaligned(tensor: torch.Tensor) -> bool:
    """Whether moving the storage would align the tensor.

    A slice of an aligned storage is left alone.
    """
    return (
        tensor.data_ptr() % ALIGNMENT != 0
        and tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
    )


def realign(
    tensors: Sequence[torch.Tensor], weights: Collection[int], *, own_executions: int = 1
) -> dict[int, str]:
    """Move misaligned storages to aligned memory. Returns why some stayed, by their position."""
    by_storage: dict[int, list[int]] = defaultdict(list)
    reasons: dict[int, str] = {}
    for index, tensor in enumerate(tensors):
        if tensor.untyped_storage().data_ptr() % ALIGNMENT:
            by_storage[id(tensor.untyped_storage())].append(index)
    for positions in by_storage.values():
        holders = [tensors[index] for index in positions]
        if not any(map(is_misaligned, holders)):
            continue
        is_weight = any(index in weights for index in positions)
        if reason := why_not_movable(holders, is_weight=is_weight):
            reasons |= dict.fromkeys(positions, reason)
            continue
        storage = holders[0].untyped_storage()
        aligned = torch.UntypedStorage(storage.nbytes(), device="cpu")
        ctypes.memmove(aligned.data_ptr(), storage.data_ptr(), storage.nbytes())
        _move(holders, aligned, own_executions)
    return reasons


def _move(holders: Sequence[torch.Tensor], to: torch.UntypedStorage, own_executions: int) -> None:
    storage = holders[0].untyped_storage()
    state = state_of(storage)
    is_mapped = state.from_checkpoint
    drop = functools.partial(_drop_pages, storage.data_ptr(), storage.nbytes())
    storages.swap_memory(storage, to)
    left = to, state.owner
    # From now on, a storage that cannot be resized has been exported to NumPy.
    state.owner, state.from_checkpoint = None, False
    if are_sole_holders(holders) and (is_mapped or to.resizable()):
        host_memory.free_when_safe(
            left, own_executions=own_executions, then=drop if is_mapped else None
        )
    else:  # another thread took hold of it during the copy
        state.abandoned = left


def _drop_pages(address: int, nbytes: int) -> None:
    """Release a moved weight's pages. One unused weight keeps the whole checkpoint mapped."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def owner_of(tensor: torch.Tensor, shape: tuple[int, ...], dtype: Any) -> jax.Array | None:
    """The XLA array whose memory this tensor is, if there is one of that shape and dtype."""
    entry = state_of(tensor.untyped_storage()).owner
    if entry is None:
        return None
    array, address, held_shape, held_dtype = entry
    matches = address == tensor.data_ptr() and held_shape == shape and held_dtype is dtype
    return array if matches and not array.is_deleted() else None


def hand_to_xla(tensor: torch.Tensor, aliases: Aliases) -> jax.Array:
    """Move a storage into a buffer that XLA owns."""
    array = aliases.copy_of(tensor.data_ptr())
    _move([tensor], _storage_over(array), own_executions=1)
    _set_owner(tensor, array)
    return array


def _is_owner(tensor: torch.Tensor, array: jax.Array) -> bool:
    owner = state_of(tensor.untyped_storage()).owner
    return owner is not None and owner.array is array


def follow(tensor: torch.Tensor, donated: jax.Array, result: jax.Array) -> bool:
    """After an execution, make its result the owner, if the donated array was."""
    if not _is_owner(tensor, donated):
        return False
    if result.unsafe_buffer_pointer() != tensor.data_ptr():  # XLA did not update it in place
        storages.swap_memory(tensor.untyped_storage(), _storage_over(result))
        host_memory.free_when_safe(donated, own_executions=1)
    _set_owner(tensor, result)
    return True


def blank_if_freed(tensor: torch.Tensor, donated: jax.Array) -> bool:
    """Point a tensor at valid memory if XLA has freed its donated buffer. Returns if it had."""
    is_lost = _is_owner(tensor, donated) and donated.is_deleted()
    if is_lost:
        storage = tensor.untyped_storage()
        blank = torch.full((storage.nbytes(),), 0xFF, dtype=torch.uint8, device="cpu")
        storages.swap_memory(storage, blank.untyped_storage())
    return is_lost


def _storage_over(array: jax.Array) -> torch.UntypedStorage:
    storage = storages.storage_at(array.unsafe_buffer_pointer(), array.nbytes)
    storages.make_resizable(storage)
    return storage


def _set_owner(tensor: torch.Tensor, array: jax.Array) -> None:
    owner = Owner(array, tensor.data_ptr(), array.shape, tensor.dtype)
    state_of(tensor.untyped_storage()).owner = owner
