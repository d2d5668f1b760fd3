"""Tensors that already are on the accelerator. Nothing passes the host.

Both `from_dlpack` calls make the consumer's stream wait for the producer's, and a call returns
only when XLA is done, so torch's allocator cannot hand out an input's memory early.
"""

import jax
import torch
from torch import Tensor

from dynamo_xla import counters
from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.runtime.memory.resident import Resident, stored_values


class Cuda(Resident):
    def to_device(self, index: int, tensor: Tensor) -> jax.Array:
        layout = self.signature.inputs[index]
        if not self._is_local(tensor.device.type) or not layout.nbytes:
            host = numpy_copy(stored_values(tensor, layout))
            return jax.device_put(host, self.shardings[index])
        stored = stored_values(tensor, layout).resolve_conj().resolve_neg()
        # An updated input is donated, and XLA may only consume memory of its own.
        is_updated = index in self.signature.updated
        if not stored.is_contiguous() or stored.data_ptr() % 256:
            stored = stored.clone(memory_format=torch.contiguous_format)
            counters.total.bytes_copied += layout.nbytes
        flat = jax.dlpack.from_dlpack(stored.view(-1).view(stored.shape))
        if is_updated:
            counters.total.bytes_copied += layout.nbytes
        return flat.copy() if is_updated else flat

    def _is_local(self, device_type: str) -> bool:
        return device_type == self.device.platform

    def _keep(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        """Weights are read where they are, so they stay live."""

    def to_torch(self, array: jax.Array, device: str) -> Tensor:
        if self._is_local(torch.device(device).type) and array.size:
            return torch.from_dlpack(array)
        return super().to_torch(array, device)
