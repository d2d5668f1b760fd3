"""Whether a storage may move.

It may if its memory is torch's own or a checkpoint's, and the tensors in hand are all that hold
it. Any other holder might be a NumPy array or a DLPack export, which keeps the bare address.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from dynamo_xla.compat import storages

#: On a storage: whether it is mapped from a checkpoint; None once it has been seen just once.
FROM_CHECKPOINT = "_xla_from_checkpoint"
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


def obstacle(tensors: Sequence[torch.Tensor], *, is_weight: bool) -> str | None:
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
    notes = vars(storage)
    keeps_coming = FROM_CHECKPOINT in notes and storage.nbytes() >= _WORTH_A_LOOK_BYTES
    if notes.setdefault(FROM_CHECKPOINT, None) is None and (is_weight or keeps_coming):
        notes[FROM_CHECKPOINT] = _in_checkpoint_mapping(storage.data_ptr())
    return bool(notes[FROM_CHECKPOINT])


def forget_origin(storage: torch.UntypedStorage) -> None:
    """After a move, being fixed means that `.numpy()` has been called."""
    vars(storage)[FROM_CHECKPOINT] = False


def _in_checkpoint_mapping(address: int) -> bool:
    """In a private mapping of a safetensors file, whose writes reach nobody else."""
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        for start, end, path in _PRIVATE_FILE_MAPPING.findall(maps):
            if int(start, 16) <= address < int(end, 16):
                path = path.removesuffix(" (deleted)")
                return path.endswith(".safetensors") or _starts_like_safetensors(path)
    return False


def _starts_like_safetensors(path: str) -> bool:
    """The Hugging Face cache names its files by hash."""
    try:
        with open(path, "rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False
