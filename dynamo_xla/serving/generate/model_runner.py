"""Running a plan's steps. The weights are bound once, so that a step costs little Python."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from dynamo_xla import devices, metrics
from dynamo_xla.compat import pjrt
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY, numpy_copy
from dynamo_xla.executable import DataError
from dynamo_xla.integrations.slot_layout import Rows
from dynamo_xla.runtime.memory import aliases, allocator, cpu_storage
from dynamo_xla.serving.generate.plan import (
    ALLOCATION,
    ENCODE,
    EVERY,
    LAST,
    ONE_TOKEN,
    Plan,
    Step,
    StepShape,
    named_weights,
)
from dynamo_xla.serving.generate.slot_states import SlotStates


class StatesLost(Exception):
    """A step has failed after taking over the slots' memory. All slots are empty now."""


class TokenChunk(NamedTuple):
    """Tokens to add to one slot, from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class _BoundStep:
    def __init__(
        self, step: Step, weights: dict[str, jax.Array], states: list[Any], device: Device
    ) -> None:
        """`states` are the shapes and dtypes of the results that come before its outputs."""
        loaded, description = step.executable.loaded, step.executable.description
        types = [*states, *((x.shape, TO_NUMPY[x.layout.dtype]) for x in description.outputs)]
        types += [((2,), np.int64)] * bool(description.checks)
        results = [jax.ShapeDtypeStruct(*each, sharding=device.sharding) for each in types]
        self._runner, self._checks = pjrt.Runner(loaded, results), description.checks
        self._weights = [weights[name] for name in step.weights]
        allocator.keep_for_reuse(pjrt.scratch_bytes(loaded), 0)

    def __call__(self, arrays: list[jax.Array]) -> tuple[list[jax.Array], DataError | None]:
        started = time.perf_counter()
        metrics.total.executions += 1
        results = self._runner.run([*arrays, *self._weights])
        results[-1].block_until_ready()
        metrics.total.execute_seconds += time.perf_counter() - started
        code, value = np.asarray(results.pop()).tolist() if self._checks else (0, 0)
        return results, DataError(self._checks[code - 1], value) if code else None


class ModelRunner:
    def __init__(self, model: Any, plan: Plan, device: Device) -> None:
        self.plan, self._device, layout = plan, device, plan.layout
        self.slots, self.context, self.vocabulary = layout.slots, layout.context, plan.vocabulary
        named = named_weights(model) | plan.constants
        used = {name: named[name] for step in plan.steps.values() for name in step.weights}
        self.weight_bytes = sum(x.nbytes for x in used.values())
        #: It keeps alive the memory that the bound weights read.
        self._used, weights = used, _bound(used, device)
        states = [(layout.shape_of(x), TO_NUMPY[x.stored_dtype]) for x in layout.states]
        self._steps = {
            shape: _BoundStep(step, weights, [] if shape == ALLOCATION else states, device)
            for shape, step in plan.steps.items()
        }
        self._makers: dict[Any, Any] = {}
        self._states, self._source_ends = self._allocate(), [0] * layout.slots

    def _allocate(self) -> SlotStates:
        on_host = self._device is devices.own_cpu()
        return SlotStates(self.plan.layout, self._steps[ALLOCATION]([])[0], on_host)

    def shape_for(self, rows: int = 1, tokens: int = 1, *, every: bool = False) -> StepShape:
        """The quickest step for as many of these rows and tokens as one can take.

        With `every`, it gives logits after each token.
        """
        shapes = [
            s
            for s in self.plan.steps
            if s.kind in (LAST, EVERY) and min(s.rows, rows) * min(s.tokens, tokens) > 1
        ]
        shapes = [s for s in shapes if s.kind == EVERY or not every]
        if not self.plan.layout.can_rewind:  # padding would go into the state
            shapes = [s for s in shapes if s.tokens <= tokens]
        whole = [s for s in shapes if s.rows >= rows and s.tokens >= tokens]
        return min(whole, key=_size) if whole else max(shapes, key=_size, default=ONE_TOKEN)

    def run(self, chunks: Sequence[TokenChunk], shape: StepShape) -> Tensor:
        """Logits after each chunk, or after each token of one chunk for a step of that kind."""
        for slot, start, tokens in chunks:
            self._states.note_write(slot, start + len(tokens))
        (logits,) = self._execute(shape, [np.array(x, np.int64) for x in self._rows(chunks, shape)])
        count = len(chunks[0].tokens) if shape.kind == EVERY else len(chunks)
        return torch.from_numpy(np.asarray(logits)[:count].copy())

    def reset_slot(self, slot: int, origin: int, count: int, source: Tensor | None = None) -> None:
        """Start `slot` from the first `count` tokens of `origin`, or from an encoder's input."""
        self._states.reset(slot, origin, count)
        if source is None:
            return
        is_text = source.dim() == 1
        length = self._source_ends[slot] = (
            len(source) if is_text else self.plan.layout.source_length
        )
        shape = min(s for s in self.plan.steps if s.kind == ENCODE and s.tokens >= length)
        given = (
            np.pad(source.numpy(), (0, shape.tokens - length), "edge")
            if is_text
            else numpy_copy(source)
        )
        self._execute(shape, [given[None], np.array([slot]), np.array([length])])

    def _execute(self, shape: StepShape, inputs: Sequence[np.ndarray]) -> list[jax.Array]:
        held = self._states.arrays
        try:
            results, error = self._steps[shape]([*held, *map(self._on_device, inputs)])
        except jax.errors.JaxRuntimeError as failure:
            if not held[0].is_deleted():
                raise
            self._states = self._allocate()
            raise StatesLost from failure
        self._states.arrays = results[: len(held)]
        if error:
            raise error.as_eager_error("a step", None)
        return results[len(held) :]

    def _on_device(self, x: np.ndarray) -> jax.Array:
        if (kind := (x.shape, x.dtype)) not in self._makers:
            self._makers[kind] = pjrt.array_maker(*kind, self._device.in_jax, copy=True)
        return self._makers[kind](x)

    def _rows(self, chunks: Sequence[TokenChunk], shape: StepShape) -> Rows:
        """Pad a chunk by repeating its last token and position. That cache write is idempotent."""
        spare = shape.rows - len(chunks)
        ends = [chunk.start + len(chunk.tokens) for chunk in chunks] + [0] * spare
        chunks = [*chunks, *[chunks[0]] * spare]
        places = [[min(i, len(chunk.tokens) - 1) for i in range(shape.tokens)] for chunk in chunks]
        pairs = [*zip(chunks, places, strict=True)]
        return Rows(
            [[chunk.tokens[i] for i in row] for chunk, row in pairs],
            [[chunk.start + i for i in row] for chunk, row in pairs],
            [chunk.slot for chunk in chunks],
            ends,
            [
                self._source_ends[chunk.slot] if end else 0
                for chunk, end in zip(chunks, ends, strict=True)
            ],
            chunks[0].start,
        )


def _size(shape: StepShape) -> int:
    return shape.rows * shape.tokens


def _bound(weights: dict[str, Tensor], device: Device) -> dict[str, jax.Array]:
    """On the host, XLA reads the weights where they lie. Other devices get a copy."""
    on_host = device is devices.own_cpu()
    if on_host:
        cpu_storage.realign([*weights.values()], range(len(weights)), own_executions=0)

    def bound(x: Tensor) -> jax.Array:
        kind = tuple(x.shape), TO_NUMPY[x.dtype]
        is_shared = on_host and x.is_contiguous() and x.numel() > 0
        memory: Any = aliases.ANY_MEMORY.from_address(x.data_ptr())
        host = np.ndarray(*kind, memory) if is_shared else numpy_copy(x)
        return pjrt.array_maker(*kind, device.in_jax, copy=not is_shared)(host)

    return {name: bound(x) for name, x in weights.items()}
