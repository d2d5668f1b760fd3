"""What the launcher asks of a memory strategy. One is made for each executable."""

import abc
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from dynamo_xla.compat import pjrt
from dynamo_xla.devices import Device
from dynamo_xla.executable import Executable, Output, Signature
from dynamo_xla.layout import Layout
from dynamo_xla.runtime.memory import allocator, writeback


class Strategy(abc.ABC):
    #: Whether a failed check is read at the next call, so that the host need not wait for this one.
    async_errors = False
    #: Whether a call may be queued before that is read. Its `bind` then sees to it.
    overlaps = False

    def __init__(self, device: Device, executable: Executable, signature: Signature) -> None:
        self.device, self.executable, self.signature = device, executable, signature
        #: Whether a call holds the device's `state_lock`, and signals, from start to end.
        self.needs_lock = bool(signature.updated)

    def sync_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Bring up to date the host copies that option `resident` has left stale."""
        if writeback.stale:
            writeback.sync_to_host([tensors[index] for index in self.signature.updated])

    @abc.abstractmethod
    def bind(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: np.ndarray | None
    ) -> list[jax.Array]:
        """The executable's arguments. XLA consumes those of the updated tensors."""

    def wait_for(self, results: list[jax.Array], arrays: Sequence[jax.Array]) -> None:
        jax.block_until_ready(results)

    def require_room(self) -> None:
        """Raise `MemoryError` if the execution's allocations would fail.

        XLA:CPU takes its donated inputs first, and frees them if it then cannot allocate.
        """
        if self._bytes_to_allocate:
            allocator.try_allocating(self._bytes_to_allocate)

    @functools.cached_property
    def _bytes_to_allocate(self) -> int:
        if self.device.platform != "cpu":
            return 0
        loaded = self.executable.loaded
        # YNNPACK packs a matmul's operands in memory that XLA's plan does not show.
        packing = max(layout.nbytes for layout in self.signature.inputs)
        return (pjrt.allocated_bytes(loaded) * 9 // 8 + packing) * len(loaded.local_devices())

    def make_room(self) -> bool:
        """Free memory after XLA has run out. Returns whether to try once more."""
        return False

    @abc.abstractmethod
    def write_back(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        """Give the updated tensors their new values, which lead the results."""

    def abandon(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], error: Exception
    ) -> bool:
        """Clean up after XLA has failed. Returns whether all updated tensors kept their values."""
        return True

    def failure(self, result: jax.Array) -> Sequence[int]:
        """Read the `[code, value]` of the execution's data checks."""
        return np.asarray(result).tolist()

    @abc.abstractmethod
    def wrap(self, results: Sequence[jax.Array]) -> list[Tensor]:
        """The outputs, which lead the results."""


def with_strides(stored: Tensor, output: Output, layout: Layout) -> Tensor:
    """Give a dense result the shape and strides that eager's has."""
    if layout.dense:
        return stored.as_strided_(output.shape, output.strides)
    spread = stored.new_empty_strided(output.shape, output.strides)
    layout.stored_view(spread).copy_(stored)
    return spread


def sharing_storage(tensors: Sequence[Tensor], updated: Sequence[int]) -> set[int]:
    """The updated inputs whose memory another input reads. XLA assumes that none does."""
    storages = list(map(id, map(Tensor.untyped_storage, tensors)))
    if len(set(storages)) == len(storages):
        return set()
    counts = Counter(storages)
    return {index for index in updated if counts[storages[index]] > 1}


def fills_storage(tensor: Tensor, layout: Layout) -> bool:
    return layout.dense and 0 < layout.nbytes == tensor.untyped_storage().nbytes()
