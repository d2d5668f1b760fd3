"""Deferred writeback, for option `resident`: tensors whose host copy is stale."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor, nn

from dynamo_xla.compat import capturing, modes, optimizers, storages


@dataclass
class Value:
    #: What holds the storage's elements. Another layout or sharding needs them fetched first.
    key: Any
    array: jax.Array
    #: Writes the array into the storage.
    write: Callable[[torch.UntypedStorage, jax.Array], None]
    #: The updated tensor, and its version since the update. A result has neither.
    tensor: weakref.ref[Tensor] | None = None
    version: int = 0


stale: weakref.WeakKeyDictionary[torch.UntypedStorage, Value] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class _Step(threading.local):
    #: Within a whole step that may leave values behind: the results that it has left so far.
    results: list[Tensor] | None = None


step = _Step()


def mark_host_stale(tensor: Tensor, value: Value) -> None:
    with _lock:
        stale[tensor.untyped_storage()] = value


def value_of(tensor: Tensor) -> Value | None:
    return stale.get(tensor.untyped_storage()) if stale else None


def refuse_overwritten(tensors: Sequence[Tensor], updated: Sequence[int]) -> None:
    """Raise, after a sync, if torch has written to a stale input of this call."""
    updating = frozenset(updated)
    for index, tensor in enumerate(tensors if stale else ()):
        if (value := value_of(tensor)) and _was_written(value, [tensor] * (index in updating)):
            sync_to_host([tensors[each] for each in updated])


def _was_written(value: Value, updating: Sequence[Tensor]) -> bool:
    """Whether torch has written to a stale tensor.

    AOTAutograd counts a graph's own write before it runs.
    """
    tensor = value.tensor() if value.tensor else None
    if tensor is None:
        return False
    return storages.version(tensor) > value.version + any(tensor is each for each in updating)


def fetch(tensor: Tensor, updating: Sequence[Tensor] = ()) -> None:
    if stale:
        _fetch([tensor.untyped_storage()], updating)


def sync_to_host(updating: Sequence[Tensor] = ()) -> None:
    if stale:
        _fetch([*stale], updating)
        capturing.before_any_forward(None)


def _fetch(wanted: Sequence[torch.UntypedStorage], updating: Sequence[Tensor]) -> None:
    overwritten = 0
    with _lock, modes.plain_torch():
        for storage in wanted:
            if (value := stale.get(storage)) is not None:
                overwritten += _was_written(value, updating)
                value.write(storage, value.array)
                del stale[storage]
    if overwritten:
        raise RuntimeError(
            f"{overwritten} tensors were changed in torch while their true values were on the "
            "device (option resident). They now have those values, without that change. Call "
            "dynamo_xla.sync() before you change a weight or an optimizer's state."
        )


def sync_first(*_: Any) -> None:
    """A hook for anything that is about to read or write torch's memory."""
    if not modes.is_being_traced():
        sync_to_host()


_watched: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def defer_writeback(modules: Sequence[nn.Module], owners: Sequence[Any]) -> Iterator[None]:
    """Leave the state and gradients of these modules and optimizers on the device, during a whole
    step.
    """
    for root in (each for each in (*modules, *owners) if each not in _watched):
        for holder in root.modules() if isinstance(root, nn.Module) else [root]:
            if holder not in _watched:
                _watched.add(holder)
                holder.register_state_dict_pre_hook(sync_first)
                holder.register_load_state_dict_pre_hook(sync_first)
    optimizers.before_every_eager_step(sync_first)
    capturing.before_any_forward(None)
    results: list[Tensor] = []
    step.results = results
    try:
        yield
    finally:
        step.results = None
        groups = (group["params"] for owner in owners for group in owner.param_groups)
        stay = {id(p.grad.untyped_storage()) for g in groups for p in g if p.grad is not None}
        for result in results:
            if id(result.untyped_storage()) not in stay:
                fetch(result)
        capturing.before_any_forward(sync_first if stale else None)
