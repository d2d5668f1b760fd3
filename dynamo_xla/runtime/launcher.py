"""Running an executable: bind the inputs, run, check, wrap the outputs."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from dynamo_xla import counters
from dynamo_xla.compat import pjrt
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.executable import DataError
from dynamo_xla.runtime import in_flight, signals
from dynamo_xla.runtime.memory import retirement
from dynamo_xla.runtime.memory.strategy import Strategy


class Launcher:
    def __init__(self, memory: Strategy) -> None:
        self.executable, self.device, self.last_used = memory.executable, memory.device, 0
        self._memory, self._signature = memory, memory.signature
        self._checks = memory.executable.description.checks
        self._runner = pjrt.Runner(memory.executable.loaded, self._result_types())

    def _result_types(self) -> list[jax.ShapeDtypeStruct]:
        layouts = [self._signature.inputs[index] for index in self._signature.updated]
        layouts += [output.layout for output in self.executable.description.outputs]
        types = [(layout.stored_shape, TO_NUMPY[layout.dtype]) for layout in layouts]
        types += [((2,), np.dtype(np.int64))] * bool(self._checks)
        placed = self.executable.result_shardings or [self.device.sharding] * len(types)
        return [jax.ShapeDtypeStruct(*t, sharding=s) for t, s in zip(types, placed, strict=True)]

    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> list[Tensor]:
        started = time.perf_counter()
        try:
            in_flight.executions.append(None)
            if self._memory.takes_turns:
                with self.device.state_lock, signals.held():
                    results = self._run(tensors, scalars)
            else:
                results = self._run(tensors, scalars)
        finally:
            in_flight.executions.pop()
            counters.total.execute_seconds += time.perf_counter() - started
            if retirement.waiting:
                retirement.release()
        if self._checks:
            code, value = self._memory.failure(results[-1])
            if code:
                raise DataError(self._checks[code - 1], value)
        return self._memory.wrap(results)

    def _run(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> list[jax.Array]:
        """Returns the results that follow the updated inputs, once they are ready."""
        memory, updated = self._memory, self._signature.updated
        arrays = memory.bind(tensors)
        if scalars:
            arrays += memory.bind_scalars(scalars)
        if self._signature.random:
            arrays.append(memory.bind_seed(_draw_seed()))
        counters.total.executions += 1
        if updated:
            signals.updating()
        try:
            results = self._runner.run(arrays)
            memory.wait_for(results)
        except jax.errors.JaxRuntimeError as error:
            memory.abandon(tensors, arrays, error)
            raise
        if not updated:
            return results
        memory.write_back(tensors, arrays, results)
        return results[len(updated) :]


def _draw_seed() -> int:
    """From torch's generator, so that `manual_seed` and `set_rng_state` apply."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
