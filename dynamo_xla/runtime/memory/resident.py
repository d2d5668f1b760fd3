"""CPU tensors on another device or on a mesh. Weights stay there between calls.

Updated tensors are also written back after each call, so torch never holds a stale value.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from dynamo_xla import counters
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY, numpy_copy, tensor_copy
from dynamo_xla.executable import SCALAR_DTYPES, Executable, Signature
from dynamo_xla.layout import Layout
from dynamo_xla.runtime import staleness
from dynamo_xla.runtime.memory.strategy import Strategy, with_strides


def stored_values(tensor: Tensor, layout: Layout) -> Tensor:
    """Undoes the lazy conjugation and negation that the program applies itself."""
    stored = layout.stored_view(tensor.detach())
    stored = stored.conj() if layout.dense and layout.conjugated else stored
    return stored.neg() if layout.dense and layout.negated else stored


class Resident(Strategy):
    def __init__(
        self,
        device: Device,
        executable: Executable,
        signature: Signature,
        shardings: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(device, executable, signature)
        self.shardings = shardings or [device.sharding] * len(signature.argument_types())
        self.takes_turns = True  # another call may consume the arrays that this one reads

    def bind(self, tensors: Sequence[Tensor]) -> list[jax.Array]:
        with jax.enable_x64(True):
            return [self.to_device(index, tensor) for index, tensor in enumerate(tensors)]

    def bind_scalars(self, values: Sequence[Any]) -> list[jax.Array]:
        scalars = [np.array(value, TO_NUMPY[SCALAR_DTYPES[type(value)]]) for value in values]
        with jax.enable_x64(True):
            return jax.device_put(scalars, self.shardings[-1])  # all of them are replicated

    def bind_seed(self, seed: int) -> jax.Array:
        return self.bind_scalars([seed])[0]

    def write_back(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        for index, result in zip(self.signature.updated, results, strict=False):
            self._write(index, tensors[index], result)

    def wrap(self, results: Sequence[jax.Array]) -> list[Tensor]:
        return [
            with_strides(self.to_torch(array, output.device), output, output.layout)
            for output, array in zip(self.executable.description.outputs, results, strict=False)
        ]

    def to_device(self, index: int, tensor: Tensor) -> jax.Array:
        layout, is_updated = self.signature.inputs[index], index in self.signature.updated
        stays = is_updated or index in self.signature.weights
        if stays:
            stamp, array = staleness.copies_of(tensor).get(self._key(index, tensor), (None, None))
            now = staleness.stamp(tensor)
            # AOTAutograd counts a graph's write to its input just before the graph runs.
            fresh = stamp == now._replace(version=now.version - (is_updated and now.version > 0))
            if fresh and not array.is_deleted():
                return array
        counters.total.bytes_copied += layout.nbytes
        array = jax.device_put(numpy_copy(stored_values(tensor, layout)), self.shardings[index])
        if stays:
            self._keep(index, tensor, array)
        return array

    def _key(self, index: int, tensor: Tensor) -> Any:
        return self.shardings[index], self.signature.inputs[index], tensor.storage_offset()

    def _keep(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        staleness.copies_of(tensor)[self._key(index, tensor)] = staleness.stamp(tensor), array

    def _write(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        layout = self.signature.inputs[index]
        stored = self.to_torch(array, str(tensor.device))
        stored = stored.conj() if layout.dense and layout.conjugated else stored
        stored = stored.neg() if layout.dense and layout.negated else stored
        layout.stored_view(tensor.data).copy_(stored)
        staleness.copies_of(tensor).clear()
        self._keep(index, tensor, array)

    def to_torch(self, array: jax.Array, device: str) -> Tensor:
        counters.total.bytes_copied += array.nbytes
        return tensor_copy(np.asarray(array)).to(device)
