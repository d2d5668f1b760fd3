"""Whether a storage may move: only when nothing outside torch can hold its address."""

import bisect
import contextlib
import gc
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType

import torch

from dynamo_xla.compat import storages


def movable(tensors: Sequence[torch.Tensor], *, thorough: bool) -> list[torch.Tensor]:
    """The tensors whose storages may move. Only a `thorough` look, which is slow, can clear
    memory that is mapped from a checkpoint or that several tensors view."""
    checkpoints = CheckpointMappings() if thorough else None
    alone, viewed = [], []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        # `from_numpy`, `frombuffer`, DLPack imports and `.numpy()` all leave a storage fixed.
        ours = storage.resizable() or (checkpoints is not None and storage in checkpoints)
        if not ours or storage.is_shared():
            continue
        if storages.tensors_on(storage) == 1 and not _may_be_exported(tensor, views=0):
            alone.append(tensor)
        elif thorough:
            viewed.append(tensor)
    exported = _exported_storages(viewed) if viewed else set()
    return alone + [tensor for tensor in viewed if id(tensor.untyped_storage()) not in exported]


def _may_be_exported(tensor: torch.Tensor, views: int) -> bool:
    """DLPack holds a tensor from C++, as a view holds its base. It refuses ones that need grad."""
    return not tensor.requires_grad and storages.cpp_holders(tensor) > views


def _exported_storages(tensors: Sequence[torch.Tensor]) -> set[int]:
    """A NumPy array holds a tensor that nothing else in Python refers to."""
    wanted = {id(tensor.untyped_storage()) for tensor in tensors}
    plain = (torch.Tensor, torch.nn.Parameter)
    aliases = tuple(
        each for each in gc.get_objects() if type(each) in plain and _storage_id(each) in wanted
    )
    views = Counter(id(storages.view_base(alias)) for alias in aliases)
    visible = set(_ids_in_running_frames(inspect.currentframe()))
    for holder in gc.get_referrers(*aliases):
        if holder is not aliases and type(holder) not in plain:
            visible.update(map(id, gc.get_referents(holder)))
    return {
        _storage_id(alias)
        for alias in aliases
        if _may_be_exported(alias, views[id(alias)])
        or not (id(alias) in visible or storages.cpp_holders(alias))
    }


def _storage_id(tensor: torch.Tensor) -> int:
    try:
        return id(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):
        return 0  # sparse and functorch tensors have none


def _ids_in_running_frames(frame: FrameType | None) -> Iterable[int]:
    """The collector does not report the local variables of running functions."""
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            yield from list(map(id, variables.values()))
            if type(variables) is dict and sys.gettrace() is None:
                variables.clear()  # a snapshot, which would keep the variables alive
        frame = frame.f_back


class CheckpointMappings:
    """This process's private mappings of safetensors files. Writes to them reach nobody else."""

    def __init__(self) -> None:
        self._mappings: list[tuple[int, int, str]] = []
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
                span, permissions, _, _, inode, *path = line.split(maxsplit=5)
                if permissions == "rw-p" and inode != "0":
                    start, end = (int(bound, 16) for bound in span.split("-"))
                    self._mappings.append((start, end, path[0]))

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        address = storage.data_ptr()
        index = bisect.bisect(self._mappings, address, key=lambda mapping: mapping[0]) - 1
        if index < 0 or address >= self._mappings[index][1]:
            return False
        path = self._mappings[index][2].removesuffix(" (deleted)")
        return path.endswith(".safetensors") or _starts_like_safetensors(path)


def _starts_like_safetensors(path: str) -> bool:
    """The Hugging Face cache names its files by hash."""
    try:
        with open(path, "rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False
