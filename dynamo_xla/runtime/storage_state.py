"""What this package knows about one of the user's storages. It dies with the storage."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import torch

_ATTRIBUTE = "_xla_state"
_generations = itertools.count()


class Owner(NamedTuple):
    """The XLA array whose buffer is the storage's memory."""

    array: jax.Array
    address: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(slots=True)
class StorageState:
    owner: Owner | None = None
    #: Memory that the storage has left, and that something may still have the address of.
    abandoned: Any = None
    #: Whether it is mapped from a checkpoint. None until that has been looked up.
    from_checkpoint: bool | None = None
    #: Whether an earlier call has asked if it may move.
    was_seen: bool = False
    #: Folded weights and copies on other devices, made from its values.
    derived: dict[Hashable, Any] = field(default_factory=dict)
    #: Changes when `derived` is declared out of date.
    generation: int = field(default_factory=_generations.__next__)

    def invalidate(self) -> None:
        self.derived, self.generation = {}, next(_generations)


def state_of(storage: torch.UntypedStorage) -> StorageState:
    attributes = vars(storage)
    return attributes.get(_ATTRIBUTE) or attributes.setdefault(_ATTRIBUTE, StorageState())
