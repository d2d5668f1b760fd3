"""Knowing when a copy made from a weight is out of date: frozen, or kept on another device."""

import itertools
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from dynamo_xla.compat import storages

_COPIES = "_xla_copies"


class _Copies(dict[Hashable, Any]):
    """What has been made from one storage. It dies with the storage, or at `refresh`."""

    _serial_numbers = itertools.count()

    def __init__(self) -> None:
        self.serial = next(self._serial_numbers)


def copies_of(tensor: Tensor) -> _Copies:
    return vars(tensor.untyped_storage()).get(_COPIES) or _attach(tensor)


def _attach(tensor: Tensor) -> _Copies:
    return vars(tensor.untyped_storage()).setdefault(_COPIES, _Copies())


def stamp(tensor: Tensor) -> tuple[int, int, int]:
    """Changes with every write that torch's version counter sees, and at `refresh`."""
    return copies_of(tensor).serial, tensor.storage_offset(), storages.version(tensor)  # type: ignore[return-value]


def refresh(model: Any) -> None:
    """Re-read frozen or device-resident weights at the next call.

    Needed only after a write that torch's version counter misses: through `.data` or NumPy, by
    peft's `merge_adapter()`, or to inference tensors. Takes a module or an optimizer.
    """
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
            vars(tensor.untyped_storage()).pop(_COPIES, None)
