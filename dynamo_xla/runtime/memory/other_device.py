"""CPU tensors on another device or on a mesh. Weights stay there between calls.

Updated tensors are written back after each call, unless option `resident` defers that.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from dynamo_xla import metrics
from dynamo_xla.compat import storages
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import numpy_copy, tensor_copy
from dynamo_xla.executable import Executable, Signature
from dynamo_xla.layout import Layout
from dynamo_xla.runtime import staleness
from dynamo_xla.runtime.memory import shared, writeback
from dynamo_xla.runtime.memory.strategy import Strategy, fills_storage, with_strides

_FEW_NUMBERS = 16


def stored_values(tensor: Tensor, layout: Layout) -> Tensor:
    """Undoes the lazy conjugation and negation that the program applies itself."""
    stored = layout.stored_view(tensor.detach())
    stored = stored.conj() if layout.dense and layout.conjugated else stored
    return stored.neg() if layout.dense and layout.negated else stored


def write_stored(tensor: Tensor, layout: Layout, stored: Tensor) -> None:
    stored = stored.conj() if layout.dense and layout.conjugated else stored
    stored = stored.neg() if layout.dense and layout.negated else stored
    layout.stored_view(tensor.data).copy_(stored)


class Resident(Strategy):
    def __init__(
        self,
        device: Device,
        executable: Executable,
        signature: Signature,
        shardings: Sequence[Any] | None,
        may_defer: bool,
    ) -> None:
        super().__init__(device, executable, signature)
        self.shardings = shardings or [device.sharding] * len(signature.argument_types())
        self.needs_lock = True  # another call may consume the arrays that this one reads
        self._may_defer, self._dtypes = may_defer, [x for _, x in signature.argument_types()]
        #: What shared tensors held when they were bound.
        self._before: dict[int, Tensor] = {}
        self._weight_bytes = {signature.inputs[index].nbytes for index in signature.weights}

    def sync_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Nothing to do: `bind` takes a stale tensor's value from the device."""

    def bind(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[jax.Array]:
        writeback.refuse_overwritten(tensors, self.signature.updated)
        self._before = {}
        numbers = [*map(np.array, scalars, self._dtypes[len(tensors) :])]
        numbers += [seeds] * (seeds is not None)
        with jax.enable_x64(True):
            arrays = [self._to_device(index, tensor) for index, tensor in enumerate(tensors)]
            return arrays + (jax.device_put(numbers, self.shardings[-1]) if numbers else [])

    def write_back(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        for index, result in zip(self.signature.updated, results, strict=False):
            tensor, layout = tensors[index], self.signature.inputs[index]
            key, is_whole = self._key(index, tensor), fills_storage(tensor, layout)
            staleness.copies_of(tensor).clear()
            if (before := self._before.pop(index, None)) is not None:
                shared.merge(layout.stored_view(tensor.data), before, _to_torch(result))
                continue
            if self._defers_writeback() and is_whole and index in self.signature.weights:
                version = storages.version(tensor)
                writeback.mark_host_stale(
                    tensor, writeback.Value(key, result, _fill, weakref.ref(tensor), version)
                )
            else:
                write_stored(tensor, layout, _to_torch(result))
                writeback.stale.pop(tensor.untyped_storage(), None)
            staleness.copies_of(tensor)[key] = staleness.stamp(tensor), result

    def abandon(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], error: Exception
    ) -> bool:
        left = [index for index in self.signature.updated if writeback.value_of(tensors[index])]
        return not any(arrays[index].is_deleted() for index in left)

    def wrap(self, results: Sequence[jax.Array]) -> list[Tensor]:
        return [
            with_strides(self._result(array, output.layout), output, output.layout)
            for output, array in zip(self.executable.description.outputs, results, strict=False)
        ]

    def _defers_writeback(self) -> bool:
        return self._may_defer and writeback.step.results is not None

    def _result(self, array: jax.Array, layout: Layout) -> Tensor:
        """A result as a tensor. A possible gradient stays on the device, behind untouched zeros."""
        may_be_gradient = layout.dense and layout.nbytes and layout.nbytes in self._weight_bytes
        if not (may_be_gradient and self._defers_writeback()):
            return _to_torch(array)
        zeros = torch.from_numpy(np.zeros(layout.nbytes, np.uint8)).untyped_storage()
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu").set_(zeros, 0, array.shape)  # type: ignore[call-overload]
        writeback.mark_host_stale(tensor, writeback.Value(None, array, _fill))
        writeback.step.results.append(tensor)  # type: ignore[union-attr]
        return tensor

    def _to_device(self, index: int, tensor: Tensor) -> jax.Array:
        layout, is_updated = self.signature.inputs[index], index in self.signature.updated
        key = self._key(index, tensor)
        if (value := writeback.value_of(tensor)) is not None:
            if value.key == key:
                return value.array
            writeback.fetch(tensor, [tensor] * is_updated)
        # A short vector's stamp holds its values. An optimizer's hyperparameters come as one.
        is_short = len(layout.shape) == 1 and layout.shape[0] <= _FEW_NUMBERS
        # No version counts another process's writes, so shared memory is read on every call.
        is_shared = tensor.is_shared() and shared.is_merged(tensor)
        stays = (is_updated or is_short or index in self.signature.weights) and not is_shared
        if stays:
            stamp, array = staleness.copies_of(tensor).get(key, (None, None))
            now = staleness.stamp(tensor)
            # AOTAutograd counts a graph's write to its input just before the graph runs.
            fresh = stamp == now._replace(version=now.version - (is_updated and now.version > 0))
            if fresh and not array.is_deleted():
                return array
        metrics.total.bytes_copied += layout.nbytes
        values = numpy_copy(stored_values(tensor, layout))
        if is_shared and is_updated:
            self._before[index] = tensor_copy(values)
        array = jax.device_put(
            values.astype(self._dtypes[index], copy=False), self.shardings[index]
        )
        if stays:
            staleness.copies_of(tensor)[key] = staleness.stamp(tensor), array
        return array

    def _key(self, index: int, tensor: Tensor) -> Any:
        return self.shardings[index], self.signature.inputs[index], tensor.storage_offset()


def _to_torch(array: jax.Array) -> Tensor:
    metrics.total.bytes_copied += array.nbytes
    return tensor_copy(np.asarray(array))


def _fill(storage: torch.UntypedStorage, array: jax.Array) -> None:
    storage.copy_(_to_torch(array).untyped_storage())
