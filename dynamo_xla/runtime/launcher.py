"""Running an executable: bind the inputs, run, check, wrap the outputs."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from dynamo_xla import devices, metrics
from dynamo_xla.compat import pjrt
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.executable import DataError
from dynamo_xla.runtime import async_errors, signals
from dynamo_xla.runtime.memory import cuda, writeback
from dynamo_xla.runtime.memory.deferred_free import host_memory
from dynamo_xla.runtime.memory.strategy import Strategy


class Launcher:
    def __init__(self, memory: Strategy) -> None:
        self.executable, self.device, self.last_used = memory.executable, memory.device, 0
        self._memory, self._signature = memory, memory.signature
        self._checks = memory.executable.description.checks
        #: Turns a failed check into the error to raise.
        self.explain: Callable[[DataError], Exception] = lambda error: error
        self._runner = pjrt.Runner(memory.executable.loaded, self._result_types())

    def _result_types(self) -> list[jax.ShapeDtypeStruct]:
        layouts = [self._signature.inputs[index] for index in self._signature.updated]
        layouts += [output.layout for output in self.executable.description.outputs]
        types = [(layout.stored_shape, TO_NUMPY[layout.dtype]) for layout in layouts]
        types += [self._signature.failure_type] * bool(self._checks)
        placed = self.executable.result_shardings or [self.device.sharding] * len(types)
        return [jax.ShapeDtypeStruct(*t, sharding=s) for t, s in zip(types, placed, strict=True)]

    def __call__(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[Tensor]:
        if not self._memory.overlaps:
            async_errors.raise_unread()
        self._memory.sync_inputs(tensors)
        started = time.perf_counter()
        try:
            host_memory.executions.append(None)
            if self._memory.needs_lock:
                with self.device.state_lock, signals.held():
                    results = self._run(tensors, scalars, seeds)
            else:
                results = self._run(tensors, scalars, seeds)
        finally:
            host_memory.executions.pop()
            metrics.total.execute_seconds += time.perf_counter() - started
            if host_memory.waiting:
                host_memory.release()
        if self._checks and self._memory.async_errors:
            async_errors.read_later(results[-1], self._error)
        elif self._checks and (error := self._error(results[-1])):
            raise error
        return self._memory.wrap(results)

    def _error(self, failure: jax.Array) -> Exception | None:
        code, value = self._memory.failure(failure)
        return self.explain(DataError(self._checks[code - 1], value)) if code else None

    def _run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any, is_retry: bool = False
    ) -> list[jax.Array]:
        """Bind, execute and write back. Returns the results that follow the updated inputs."""
        memory, updated = self._memory, self._signature.updated
        try:
            arrays = memory.bind(tensors, scalars, seeds)
            if updated:
                memory.require_room()
                signals.updating()
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if _is_out_of_memory(error):
                raise self._out_of_memory() from error
            raise
        metrics.total.executions += 1
        try:
            results = self._runner.run(arrays)
            memory.wait_for(results, arrays)
        except jax.errors.JaxRuntimeError as error:
            is_intact = memory.abandon(tensors, arrays, error)
            if not (is_intact and _is_out_of_memory(error)):
                raise
            if not memory.make_room() or is_retry:
                raise self._out_of_memory() from error
            return self._run(tensors, scalars, seeds, is_retry=True)
        if not updated:
            return results
        memory.write_back(tensors, arrays, results)
        return results[len(updated) :]

    def _out_of_memory(self) -> Exception:
        megabytes = pjrt.allocated_bytes(self.executable.loaded) / 2**20
        return torch.OutOfMemoryError(
            f"XLA needs {megabytes:,.0f} MB for scratch and results on {self.device.in_jax}, which "
            "is not free. Nothing has been updated. Use a smaller batch or checkpointing, or "
            "delete tensors."
        )


def _is_out_of_memory(error: Exception) -> bool:
    """Whether an error is a failed allocation. XLA:CPU reports those under the code INTERNAL."""
    words = "RESOURCE_EXHAUSTED", "Out of memory"
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


def sync() -> None:
    """Wait for every device, bring back state that has stayed there, and raise a late error."""
    if devices.forked:
        return
    while host_memory.executions:  # those of other threads
        time.sleep(0.0005)
    for each in [*cuda.in_use.values()]:
        each.wait_for_all()
    writeback.sync_to_host()
    async_errors.raise_unread()
