"""Knowing when a copy made from a weight is out of date: frozen, or kept on another device."""

import ctypes
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from dynamo_xla.compat import optimizers, storages
from dynamo_xla.runtime.memory import writeback
from dynamo_xla.runtime.storage_state import state_of

_MAX_CHANNELS = 1 << 16


def copies_of(tensor: Tensor) -> dict[Hashable, Any]:
    """What has been derived from a tensor's storage. `refresh` drops it."""
    _watch_optimizers()
    return state_of(tensor.untyped_storage()).derived


class Stamp(NamedTuple):
    generation: int
    offset: int
    version: int
    #: Of a vector. Batch norm writes its statistics without raising their version.
    content: bytes | None


def stamp(tensor: Tensor) -> Stamp:
    """A value that changes with every write by torch's own ops, and at `refresh`."""
    may_be_statistics = tensor.dim() == 1 and not isinstance(tensor, nn.Parameter)
    content = _content(tensor) if may_be_statistics and len(tensor) <= _MAX_CHANNELS else None
    offset = int(tensor.storage_offset())
    _watch_optimizers()
    return Stamp(
        state_of(tensor.untyped_storage()).generation, offset, storages.version(tensor), content
    )


def _content(vector: Tensor) -> bytes:
    vector = vector.contiguous().cpu()
    return ctypes.string_at(vector.data_ptr(), vector.nbytes)


@functools.cache
def _watch_optimizers() -> None:
    """Refresh after each step of a fused optimizer, which raises no version counter."""

    def forget_fused(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        if any(group.get("fused") for group in optimizer.param_groups):
            refresh(optimizer)

    optimizers.after_every_eager_step(forget_fused)


def refresh(model: Any) -> None:
    """Re-read frozen or device-resident weights at the next call.

    Needed only after a write that torch's version counter misses: through `.data` or NumPy, by
    peft's `merge_adapter()`, or to inference tensors. Takes a module or an optimizer.
    """
    writeback.sync_to_host()
    if isinstance(model, nn.Module):
        tensors = [*model.parameters(), *model.buffers()]
    elif hasattr(model, "param_groups"):
        tensors = [p for group in model.param_groups for p in group["params"]]
        tensors += [
            t for state in model.state.values() for t in state.values() if isinstance(t, Tensor)
        ]
    else:
        raise TypeError(f"refresh takes a module or an optimizer, not {type(model).__name__}.")
    for tensor in tensors:
        if not tensor.is_sparse:
            state_of(tensor.untyped_storage()).invalidate()
