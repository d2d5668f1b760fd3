"""Running an executable where it cannot read torch's CPU memory in place."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from dynamo_xla.compat import pjrt
from dynamo_xla.dtypes import TO_NUMPY, numpy_copy, tensor_copy
from dynamo_xla.executable import SCALAR_DTYPES, Executable, Signature
from dynamo_xla.layout import Layout
from dynamo_xla.runtime import signals, staleness
from dynamo_xla.runtime.executor import Executor
from dynamo_xla.runtime.launcher import draw_seed, raise_if_failed, result_types, with_strides


def _stored_values(tensor: Tensor, layout: Layout) -> Tensor:
    """Undoes the lazy conjugation and negation that the program applies itself."""
    stored = layout.stored_view(tensor.detach())
    stored = stored.conj() if layout.dense and layout.conjugated else stored
    return stored.neg() if layout.dense and layout.negated else stored


class CopyingLauncher:
    """For CPU tensors on another device or on a mesh. Weights stay there between calls.

    Updated tensors are also written back after each call, so torch never holds a stale value.
    """

    def __init__(
        self,
        executor: Executor,
        executable: Executable,
        signature: Signature,
        shardings: Sequence[Any] | None = None,
    ) -> None:
        self.executor, self.executable, self.signature = executor, executable, signature
        self.last_used = 0
        self.shardings = shardings or [executor.sharding] * len(signature.argument_types())
        types = result_types(signature, executable)
        placed = executable.result_shardings or [executor.sharding] * len(types)
        self._runner = pjrt.Runner(
            executable.loaded,
            [
                jax.ShapeDtypeStruct(*kind, sharding=s)
                for kind, s in zip(types, placed, strict=True)
            ],
        )

    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> list[Tensor]:
        executor = self.executor
        self.last_used, started = next(executor.clock), time.perf_counter()
        executor.in_flight.append(None)
        try:
            with jax.enable_x64(True), executor.state_lock, signals.held_from_first_update():
                return self._run(
                    tensors, [*scalars, draw_seed()] if self.signature.random else scalars
                )
        finally:
            executor.in_flight.pop()
            executor.counters.execute_seconds += time.perf_counter() - started

    def _run(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> list[Tensor]:
        arrays = [self.to_device(index, tensor) for index, tensor in enumerate(tensors)]
        for value in scalars:
            scalar = np.array(value, TO_NUMPY[SCALAR_DTYPES[type(value)]])
            arrays.append(jax.device_put(scalar, self.shardings[len(arrays)]))
        self.executor.counters.executions += 1
        results = jax.block_until_ready(self._runner.run(arrays))
        description, updated = self.executable.description, self.signature.updated
        if description.checks:
            raise_if_failed(self.executable, *np.asarray(results[-1]).tolist())
        signals.updating()
        for index, array in zip(updated, results, strict=False):
            self.write_back(index, tensors[index], array)
        return [
            with_strides(self.to_torch(array, output.device), output, output.layout)
            for output, array in zip(description.outputs, results[len(updated) :], strict=False)
        ]

    def to_device(self, index: int, tensor: Tensor) -> jax.Array:
        layout, is_updated = self.signature.inputs[index], index in self.signature.updated
        stays = is_updated or index in self.signature.weights
        if stays:
            stamp, array = staleness.copies_of(tensor).get(self._key(index, tensor), (None, None))
            serial, offset, version = staleness.stamp(tensor)
            # AOTAutograd counts a graph's write to its input just before the graph runs.
            fresh = stamp == (serial, offset, version - (is_updated and version > 0))
            if fresh and not array.is_deleted():
                return array
        self.executor.counters.bytes_copied += layout.nbytes
        array = jax.device_put(numpy_copy(_stored_values(tensor, layout)), self.shardings[index])
        if stays:
            self._keep(index, tensor, array)
        return array

    def _key(self, index: int, tensor: Tensor) -> Any:
        return self.shardings[index], self.signature.inputs[index], tensor.storage_offset()

    def _keep(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        staleness.copies_of(tensor)[self._key(index, tensor)] = staleness.stamp(tensor), array

    def write_back(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        layout = self.signature.inputs[index]
        stored = self.to_torch(array, str(tensor.device))
        stored = stored.conj() if layout.dense and layout.conjugated else stored
        stored = stored.neg() if layout.dense and layout.negated else stored
        layout.stored_view(tensor.data).copy_(stored)
        staleness.copies_of(tensor).clear()
        self._keep(index, tensor, array)

    def to_torch(self, array: jax.Array, device: str) -> Tensor:
        self.executor.counters.bytes_copied += array.nbytes
        return tensor_copy(np.asarray(array)).to(device)


class DlpackLauncher(CopyingLauncher):
    """For tensors that already are on the executor's accelerator. Nothing passes the host.

    Both `from_dlpack` calls make the consumer's stream wait for the producer's, and the call
    returns only when XLA is done, so torch's allocator cannot hand out an input's memory early.
    """

    def to_device(self, index: int, tensor: Tensor) -> jax.Array:
        layout = self.signature.inputs[index]
        if not self._is_local(tensor.device.type) or not layout.nbytes:
            host = numpy_copy(_stored_values(tensor, layout))
            return jax.device_put(host, self.shardings[index])
        stored = _stored_values(tensor, layout).resolve_conj().resolve_neg()
        # An updated input is donated, and XLA may only consume memory of its own.
        is_updated = index in self.signature.updated
        if not stored.is_contiguous() or stored.data_ptr() % 256:
            stored = stored.clone(memory_format=torch.contiguous_format)
            self.executor.counters.bytes_copied += layout.nbytes
        flat = jax.dlpack.from_dlpack(stored.view(-1).view(stored.shape))
        if is_updated:
            self.executor.counters.bytes_copied += layout.nbytes
        return flat.copy() if is_updated else flat

    def _is_local(self, device_type: str) -> bool:
        return device_type == self.executor.platform

    def _keep(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        """Weights are read where they are, so they stay live."""

    def to_torch(self, array: jax.Array, device: str) -> Tensor:
        if self._is_local(torch.device(device).type) and array.size:
            return torch.from_dlpack(array)
        return super().to_torch(array, device)
