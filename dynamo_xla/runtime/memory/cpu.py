"""CPU tensors on the CPU: XLA reads and updates their own memory."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import jax
import torch
from torch import Tensor

from dynamo_xla import metrics
from dynamo_xla.compat import pjrt, storages
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.errors import warn_once
from dynamo_xla.executable import Executable, Output, Signature
from dynamo_xla.layout import Layout, dense_strides
from dynamo_xla.runtime.memory import aliases, allocator, cpu_storage, shared
from dynamo_xla.runtime.memory.aliases import NeedsCopy
from dynamo_xla.runtime.memory.strategy import (
    Strategy,
    fills_storage,
    sharing_storage,
    with_strides,
)

_address = Tensor.data_ptr
_WARN_FROM_BYTES, _WARN_OF_WEIGHTS_FROM_BYTES = 1 << 20, 1 << 10
_LARGE_UPDATE_BYTES = 16 << 20
_FAILURE = ctypes.c_int64 * 2


class Host(Strategy):
    def __init__(self, device: Device, executable: Executable, signature: Signature) -> None:
        super().__init__(device, executable, signature)
        results = sum(output.layout.nbytes for output in executable.description.outputs)
        allocator.keep_for_reuse(pjrt.scratch_bytes(executable.loaded), results)
        updated = sum(signature.inputs[index].nbytes for index in signature.updated)
        self._is_first_large_update = updated >= _LARGE_UPDATE_BYTES
        if self._is_first_large_update:  # before the weights move, and again after
            allocator.trim_heap()
        self._data = aliases.data_on(device)
        self._aliases = [
            self._data.aliases(layout.stored_shape, TO_NUMPY[layout.dtype])
            for layout in signature.inputs
        ]
        for index, each in enumerate(self._aliases):
            each.expect_input(is_weight=index in signature.weights)
        self._readers: list[Any] = [
            each if layout.dense else _AlwaysCopy()
            for each, layout in zip(self._aliases, signature.inputs, strict=True)
        ]
        for index in signature.updated:  # bound apart; until then their places hold addresses
            self._readers[index] = range(2**63 - 1)
        self._seed_vectors = self._data.aliases((signature.seeds,), TO_NUMPY[torch.int64])
        #: What shared tensors held when they were bound. Calls that update take turns.
        self._before: dict[int, Tensor] = {}
        self._makers = [_tensor_maker(output) for output in executable.description.outputs]

    def bind(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[jax.Array]:
        try:
            arrays = list(map(getitem, self._readers, map(_address, tensors)))
        except NeedsCopy:
            arrays = self._bind_with_copies(tensors)
        if self.signature.updated:
            self._bind_updated(tensors, arrays)
            if self._is_first_large_update:
                self._is_first_large_update = False
                allocator.trim_heap()
        if scalars:
            arrays += map(self._data.scalar, scalars)
        if seeds is not None:
            arrays.append(self._seed_vectors.copy_of(seeds.ctypes.data))
        return arrays

    def _bind_with_copies(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self.device.state_lock:
            reasons = cpu_storage.realign(tensors, self.signature.weights)
            arrays = []
            for index, tensor in enumerate(tensors):
                try:
                    arrays.append(self._readers[index][tensor.data_ptr()])
                except NeedsCopy:
                    arrays.append(self._copy_in(index, tensor, reasons))
            return arrays

    def _bind_updated(self, tensors: Sequence[Tensor], arrays: list[Any]) -> None:
        """Bind the updated inputs.

        XLA updates in place only what it owns, so their storages move into its buffers.
        """
        overlapping, self._before = sharing_storage(tensors, self.signature.updated), {}
        for index in self.signature.updated:
            tensor, layout = tensors[index], self.signature.inputs[index]
            array = cpu_storage.owner_of(tensor, layout.stored_shape, layout.dtype)
            if array is not None and index not in overlapping:
                arrays[index] = array
                continue
            reasons: dict[int, str] = {}
            if index not in overlapping and fills_storage(tensor, layout):
                reason = cpu_storage.why_not_movable(
                    [tensor], is_weight=index in self.signature.weights
                )
                if reason is None:
                    metrics.total.bytes_copied += layout.nbytes
                    arrays[index] = cpu_storage.hand_to_xla(tensor, self._aliases[index])
                    continue
                reasons[index] = reason
            arrays[index] = self._copy_in(index, tensor, reasons)
            if layout.nbytes and shared.is_merged(tensor):
                self._before[index] = _to_tensor(arrays[index]).clone()

    def _copy_in(self, index: int, tensor: Tensor, reasons: Mapping[int, str]) -> jax.Array:
        layout = self.signature.inputs[index]
        metrics.total.bytes_copied += layout.nbytes
        is_weight = index in self.signature.weights or isinstance(tensor, torch.nn.Parameter)
        is_large = layout.nbytes >= (_WARN_OF_WEIGHTS_FROM_BYTES if is_weight else _WARN_FROM_BYTES)
        if is_large and layout.dense and (reason := reasons.get(index)):
            shape = list(layout.shape)
            warn_once(reason, f"a tensor of shape {shape} is copied on every call, {reason}.")
        if layout.nbytes and not (layout.dense and tensor.data_ptr()):
            stored = layout.stored_view(tensor.detach())
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu").copy_(stored)
        return self._aliases[index].copy_of(tensor.data_ptr())

    def wait_for(self, results: list[jax.Array], arrays: Sequence[jax.Array]) -> None:
        if results:
            results[-1].block_until_ready()

    def write_back(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        for index, result in zip(self.signature.updated, results, strict=False):
            if (before := self._before.pop(index, None)) is not None:
                layout = self.signature.inputs[index]
                metrics.total.bytes_copied += layout.nbytes
                shared.merge(layout.stored_view(tensors[index].data), before, _to_tensor(result))
            elif not cpu_storage.follow(tensors[index], arrays[index], result):
                self._copy_back(self.signature.inputs[index], tensors[index], result)

    def _copy_back(self, layout: Layout, tensor: Tensor, array: jax.Array) -> None:
        metrics.total.bytes_copied += layout.nbytes
        if not layout.dense:
            layout.stored_view(tensor.data).copy_(_to_tensor(array))
        elif layout.nbytes:
            ctypes.memmove(tensor.data_ptr(), array.unsafe_buffer_pointer(), layout.nbytes)

    def abandon(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], error: Exception
    ) -> bool:
        lost = [
            i for i in self.signature.updated if cpu_storage.blank_if_freed(tensors[i], arrays[i])
        ]
        if lost:
            error.add_note(
                f"{len(lost)} tensors were being updated in place and now hold NaN or -1. "
                "Load a checkpoint before you go on."
            )
        return not lost

    def failure(self, result: jax.Array) -> Sequence[int]:
        return _FAILURE.from_address(result.unsafe_buffer_pointer())[:]

    def wrap(self, results: Sequence[jax.Array]) -> list[Tensor]:
        return [make(array) for make, array in zip(self._makers, results)]  # noqa: B905


def _to_tensor(array: jax.Array) -> Tensor:
    tensor = storages.from_dlpack_capsule(pjrt.to_dlpack_capsule(array))
    return tensor if storages.make_resizable(tensor.untyped_storage()) else tensor.clone()


def _tensor_maker(output: Output) -> Callable[[jax.Array], Tensor]:
    layout = output.layout
    if layout.nbytes == 0:
        empty = functools.partial(torch.empty_strided, dtype=layout.dtype, device="cpu")
        return lambda array: empty(output.shape, output.strides)
    if tuple(output.strides) == dense_strides(output.shape, range(len(output.shape))):
        return _to_tensor
    return lambda array: with_strides(_to_tensor(array), output, layout)


class _AlwaysCopy(dict[int, jax.Array]):
    def __missing__(self, address: int) -> jax.Array:
        raise NeedsCopy
