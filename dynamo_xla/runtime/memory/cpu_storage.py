"""Moving a storage's memory: to an aligned address, or into a buffer that XLA can update."""

import ctypes
import functools
import mmap
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from dynamo_xla.compat import pjrt, storages
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.runtime.memory import deferred_free, ownership
from dynamo_xla.runtime.memory.aliases import ALIGNMENT, Aliases

#: On a storage: the XLA array that owns its memory. It lives exactly as long as the storage.
_OWNER = "_xla_owner"
#: On a storage: memory that it has left, and that something may still have the address of.
_LEFT = "_xla_left"


def is_misaligned(tensor: torch.Tensor) -> bool:
    """True where moving the storage would help: a slice of an aligned one is left alone."""
    return (
        tensor.data_ptr() % ALIGNMENT != 0
        and tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
    )


def realign(
    tensors: Sequence[torch.Tensor], weights: Collection[int], *, own_executions: int = 1
) -> dict[int, str]:
    """Move misaligned storages to aligned memory. Returns why some stayed, by their position."""
    by_storage: dict[int, list[int]] = defaultdict(list)
    obstacles: dict[int, str] = {}
    for index, tensor in enumerate(tensors):
        if tensor.untyped_storage().data_ptr() % ALIGNMENT:
            by_storage[id(tensor.untyped_storage())].append(index)
    for positions in by_storage.values():
        holders = [tensors[index] for index in positions]
        if not any(map(is_misaligned, holders)):
            continue
        is_weight = any(index in weights for index in positions)
        if obstacle := ownership.obstacle(holders, is_weight=is_weight):
            obstacles |= dict.fromkeys(positions, obstacle)
            continue
        storage = holders[0].untyped_storage()
        aligned = torch.UntypedStorage(storage.nbytes(), device="cpu")
        ctypes.memmove(aligned.data_ptr(), storage.data_ptr(), storage.nbytes())
        _move(holders, aligned, own_executions)
    return obstacles


def _move(holders: Sequence[torch.Tensor], to: torch.UntypedStorage, own_executions: int) -> None:
    storage = holders[0].untyped_storage()
    is_mapped = vars(storage).get(ownership.FROM_CHECKPOINT)
    drop = functools.partial(_drop_pages, storage.data_ptr(), storage.nbytes())
    storages.swap_memory(storage, to)
    left = to, vars(storage).pop(_OWNER, None)
    ownership.forget_origin(storage)
    if ownership.are_sole_holders(holders) and (is_mapped or to.resizable()):
        deferred_free.retire(left, own_executions=own_executions, then=drop if is_mapped else None)
    else:  # another thread took hold of it during the copy
        setattr(storage, _LEFT, left)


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


def hand_to_xla(tensor: torch.Tensor, aliases: Aliases) -> jax.Array:
    """Move a storage into a buffer that XLA owns."""
    array = aliases.copy_of(tensor.data_ptr())
    _move([tensor], _storage_over(array), own_executions=1)
    _set_owner(tensor, array)
    return array


def zeros_in_xla(shape: tuple[int, ...], dtype: torch.dtype, device: Device) -> torch.Tensor:
    """For large state that XLA is going to update, which then never has to move."""
    with pjrt.own_jax_settings():
        array = jnp.zeros(shape, TO_NUMPY[dtype], device=device.in_jax).block_until_ready()
    tensor = torch.empty(shape, dtype=dtype)
    storages.swap_memory(tensor.untyped_storage(), _storage_over(array))
    _set_owner(tensor, array)
    return tensor


def _is_owner(tensor: torch.Tensor, array: jax.Array) -> bool:
    return getattr(tensor.untyped_storage(), _OWNER, (None,))[0] is array


def follow(tensor: torch.Tensor, donated: jax.Array, result: jax.Array) -> bool:
    """After an execution, make its result the owner, if the donated array was."""
    if not _is_owner(tensor, donated):
        return False
    if result.unsafe_buffer_pointer() != tensor.data_ptr():  # XLA did not update it in place
        storages.swap_memory(tensor.untyped_storage(), _storage_over(result))
        deferred_free.retire(donated, own_executions=1)
    _set_owner(tensor, result)
    return True


def blank_if_freed(tensor: torch.Tensor, donated: jax.Array) -> bool:
    """XLA frees donated buffers when it fails. Leave their tensors on valid memory."""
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
    setattr(tensor.untyped_storage(), _OWNER, (array, tensor.data_ptr(), array.shape, tensor.dtype))
