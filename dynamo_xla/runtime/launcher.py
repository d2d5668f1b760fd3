"""Running an executable on CPU tensors, without copying them."""

import ctypes
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from dynamo_xla.compat import pjrt, storages
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.executable import DataError, Executable, Output, Signature
from dynamo_xla.layout import Layout, dense_strides
from dynamo_xla.notices import warn_once
from dynamo_xla.runtime import signals
from dynamo_xla.runtime.executor import Executor
from dynamo_xla.runtime.memory import moves
from dynamo_xla.runtime.memory.aliases import NeedsCopy

_address = Tensor.data_ptr
_WARN_FROM_BYTES = 1 << 20


def draw_seed() -> int:
    """From torch's generator, so that `manual_seed` and `set_rng_state` apply."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def result_types(signature: Signature, executable: Executable) -> list[tuple[Any, np.dtype]]:
    layouts = [signature.inputs[index] for index in signature.updated]
    layouts += [output.layout for output in executable.description.outputs]
    types = [(layout.stored_shape, TO_NUMPY[layout.dtype]) for layout in layouts]
    return types + [((2,), np.dtype(np.int64))] * bool(executable.description.checks)


def raise_if_failed(executable: Executable, code: int, value: int) -> None:
    if code:
        raise DataError(executable.description.checks[code - 1], value)


def with_strides(stored: Tensor, output: Output, layout: Layout) -> Tensor:
    """Give a dense result the shape and strides that eager's has."""
    if layout.dense:
        return stored.as_strided_(output.shape, output.strides)
    spread = stored.new_empty_strided(output.shape, output.strides)
    layout.stored_view(spread).copy_(stored)
    return spread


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


class Launcher:
    def __init__(self, executor: Executor, executable: Executable, signature: Signature) -> None:
        self.executor, self.executable, self.signature = executor, executable, signature
        self.last_used = 0
        self._aliases = [
            executor.data.aliases(layout.stored_shape, TO_NUMPY[layout.dtype])
            for layout in signature.inputs
        ]
        updated = set(signature.updated)
        # Updated inputs are bound apart; until then their places hold their addresses.
        self._readers: list[Any] = [
            range(2**63 - 1) if index in updated else aliases if layout.dense else _AlwaysCopy()
            for index, (aliases, layout) in enumerate(
                zip(self._aliases, signature.inputs, strict=True)
            )
        ]
        self._makers = [_tensor_maker(output) for output in executable.description.outputs]
        self._checks = bool(executable.description.checks)
        self._runner = pjrt.Runner(
            executable.loaded,
            [
                jax.ShapeDtypeStruct(*kind, sharding=executor.sharding)
                for kind in result_types(signature, executable)
            ],
        )

    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> list[Tensor]:
        executor = self.executor
        self.last_used = next(executor.clock)
        started = time.perf_counter()
        executor.in_flight.append(None)
        try:
            try:
                arrays = list(map(getitem, self._readers, map(_address, tensors)))
            except NeedsCopy:
                arrays = self._bind_with_copies(tensors)
            if scalars:
                arrays += map(executor.data.scalar, scalars)
            if self.signature.random:
                arrays.append(executor.data.new_scalar(draw_seed()))
            executor.counters.executions += 1
            if self.signature.updated:
                results = self._run_with_updates(tensors, arrays)
            else:
                results = self._runner.run(arrays)
                if results:
                    results[-1].block_until_ready()
        finally:
            executor.in_flight.pop()
            if executor.retired and not executor.in_flight:
                executor.retired.clear()
            executor.counters.execute_seconds += time.perf_counter() - started
        if self._checks:
            failure = _FAILURE.from_address(results[-1].unsafe_buffer_pointer())
            raise_if_failed(self.executable, *failure)
        return [make(array) for make, array in zip(self._makers, results)]  # noqa: B905

    def _bind_with_copies(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self.executor.state_lock:
            for tensor in moves.worth_moving([*filter(moves.is_misaligned, tensors)]):
                moves.realign(tensor)
            arrays = []
            for index, tensor in enumerate(tensors):
                try:
                    arrays.append(self._readers[index][tensor.data_ptr()])
                except NeedsCopy:
                    arrays.append(self._copy_in(index, tensor))
            return arrays

    def _copy_in(self, index: int, tensor: Tensor) -> jax.Array:
        layout = self.signature.inputs[index]
        self.executor.counters.bytes_copied += layout.nbytes
        is_weight = index in self.signature.weights and layout.nbytes >= 1024
        if is_weight or isinstance(tensor, torch.nn.Parameter) or layout.nbytes >= _WARN_FROM_BYTES:
            _warn_of_copies(tensor, layout)
        if layout.nbytes and not (layout.dense and tensor.data_ptr()):
            stored = layout.stored_view(tensor.detach())
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu").copy_(stored)
        return self._aliases[index].copy_of(tensor.data_ptr())

    def _run_with_updates(self, tensors: Sequence[Tensor], arrays: list[Any]) -> list[jax.Array]:
        """XLA updates in place only what it owns, so updated storages move into its buffers."""
        updated = self.signature.updated
        with self.executor.state_lock, signals.held_from_first_update():
            in_place = self._bind_updated(tensors, arrays)
            signals.updating()
            keeper: list[Any] = []
            _unfinished[id(keeper)] = keeper
            try:
                results = self._runner.run_into(arrays, keeper)
                results[-1].block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                self._abandon([tensors[i] for i in in_place if arrays[i].is_deleted()], error)
                raise
            for index, array in zip(updated, results, strict=False):
                if index in in_place:
                    moves.point_at(tensors[index], array)
                else:
                    self._copy_back(index, tensors[index], array)
            del _unfinished[id(keeper)]
        return results[len(updated) :]

    def _bind_updated(self, tensors: Sequence[Tensor], arrays: list[Any]) -> set[int]:
        layouts, foreign = self.signature.inputs, []
        overlapping = _sharing_storage(tensors, self.signature.updated)
        for index in self.signature.updated:
            layout = layouts[index]
            arrays[index] = moves.owner_of(tensors[index], layout.stored_shape, layout.dtype)
            if arrays[index] is None or index in overlapping:
                foreign.append(index)
        in_place = set(self.signature.updated)
        if not foreign:
            return in_place
        whole = [
            tensors[i]
            for i in foreign
            if i not in overlapping and _fills_storage(tensors[i], layouts[i])
        ]
        moving = set(map(id, moves.worth_moving(whole)))
        for index in foreign:
            tensor, layout = tensors[index], layouts[index]
            if id(tensor) in moving:
                self.executor.counters.bytes_copied += layout.nbytes
                self.executor.retire(moves.hand_to_xla(tensor, self._aliases[index]))
                arrays[index] = moves.owner_of(tensor, layout.stored_shape, layout.dtype)
            else:
                arrays[index] = self._copy_in(index, tensor)
                in_place.remove(index)
        return in_place

    def _copy_back(self, index: int, tensor: Tensor, array: jax.Array) -> None:
        layout = self.signature.inputs[index]
        self.executor.counters.bytes_copied += layout.nbytes
        if not layout.dense:
            layout.stored_view(tensor.data).copy_(_to_tensor(array))
        elif layout.nbytes:
            ctypes.memmove(tensor.data_ptr(), array.unsafe_buffer_pointer(), layout.nbytes)

    def _abandon(self, lost: Sequence[Tensor], error: Exception) -> None:
        """XLA frees donated buffers when it fails. Leave their tensors on valid memory."""
        for tensor in lost:
            storage = tensor.untyped_storage()
            blank = torch.full((storage.nbytes(),), 0xFF, dtype=torch.uint8, device="cpu")
            storages.swap_memory(storage, blank.untyped_storage())
        if lost:
            error.add_note(
                f"{len(lost)} tensors were being updated in place and now hold NaN or -1. "
                "Load a checkpoint before you go on."
            )


_FAILURE = ctypes.c_int64 * 2
#: Results that storages already point into, kept alive in case an exception cuts a call short.
_unfinished: dict[int, list[Any]] = {}


def _sharing_storage(tensors: Sequence[Tensor], updated: Sequence[int]) -> set[int]:
    """The updated inputs whose memory another input reads. XLA assumes that none does."""
    storages = list(map(id, map(Tensor.untyped_storage, tensors)))
    if len(set(storages)) == len(storages):
        return set()
    counts = Counter(storages)
    return {index for index in updated if counts[storages[index]] > 1}


def _fills_storage(tensor: Tensor, layout: Layout) -> bool:
    return layout.dense and 0 < layout.nbytes == tensor.untyped_storage().nbytes()


def _warn_of_copies(tensor: Tensor, layout: Layout) -> None:
    storage = tensor.untyped_storage()
    if layout.dense and (storage.is_shared() or not storage.resizable()):
        warn_once(
            "foreign memory",
            f"a tensor of shape {list(layout.shape)} is copied on every call, because its memory "
            "is shared or held outside torch (NumPy, DLPack) and XLA cannot use it in place. "
            "Replace it with a `.clone()` to avoid that.",
        )
