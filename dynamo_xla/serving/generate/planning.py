"""Tracing and compiling a model's steps, and checking them against its own `forward`."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from dynamo_xla.compiling.compiler import compile_source
from dynamo_xla.compiling.source import Source
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY, name_of
from dynamo_xla.executable import Description, Output, Signature
from dynamo_xla.frontend import recording
from dynamo_xla.frontend.recording import Recording
from dynamo_xla.integrations.decoders import Decoder, unsupported_reason
from dynamo_xla.integrations.slot_layout import Rows, SlotLayout
from dynamo_xla.kernels.slots import unwritten
from dynamo_xla.lowering import support
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes.rotary import fuse_rotary
from dynamo_xla.lowering.passes.slot_attention import read_slots_in_place
from dynamo_xla.lowering.targets import WITH_KERNELS, target_for
from dynamo_xla.model import ModelError
from dynamo_xla.serving.generate.model_runner import ModelRunner, TokenChunk
from dynamo_xla.serving.generate.plan import (
    ALLOCATION,
    ENCODE,
    EVERY,
    LAST,
    ONE_TOKEN,
    Plan,
    Step,
    StepShape,
    UnsupportedModel,
    named_weights,
)
from dynamo_xla.serving.settings import Settings, warmup_pool

log = logging.getLogger("dynamo_xla.serving")
#: The tokens of a prefill step; of one that may not be padded; and of one that gives all logits.
_CHUNK, _RECURRENT_CHUNK, _SCORED_CHUNK = 64, 16, 8
#: Each step for decoding has this many times the rows of the one before. Likewise for sources.
_ROW_FACTOR, _SOURCE_FACTOR, _SHORTEST_SOURCE = 8, 4, 32
_SHORTEST_CONTEXT, _USUAL_SOURCE_LIMIT = 8, 512
_EXAMPLE_TOKENS = _RECURRENT_CHUNK + 3


def planned(model: Any, settings: Settings, device: Device) -> ModelRunner:
    """A runner with the steps that give the model's own logits."""
    vocabulary = model.get_input_embeddings().num_embeddings
    limit = getattr(model.config, "max_position_embeddings", None) or _EXAMPLE_TOKENS
    tokens = [(7 * i + 5) % vocabulary for i in range(min(_EXAMPLE_TOKENS, limit))]
    with _blamed_on_the_model():
        if reason := unsupported_reason(model):
            raise UnsupportedModel(reason)
        source = _example_source(model, tokens[:5])
        decoder = Decoder(model, tokens, None if source is None else source[None])
    plan = _Planner(model, decoder, _layout(decoder, source, settings), source).plan(device)
    runner = ModelRunner(model, plan, device)
    _Check(runner, tokens, source, decoder.expected, _slack(model)).drop_wrong_steps()
    return runner


def _example_source(model: Any, tokens: Sequence[int]) -> Tensor | None:
    config = model.config
    if not config.is_encoder_decoder:
        return None
    if model.main_input_name == "input_ids":
        return torch.tensor(tokens)
    shape = config.num_mel_bins, 2 * config.max_source_positions
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)


def _layout(decoder: Decoder, source: Tensor | None, settings: Settings) -> SlotLayout:
    """With the longest context that the model, the flags and the memory allow."""

    def of_context(context: int) -> SlotLayout:
        is_text = decoder.encoded is not None and source is not None and source.dim() == 1
        sources = context if is_text else decoder.encoded[0] if decoder.encoded else 0
        return SlotLayout(decoder.states, settings.slots, context, sources)

    limit, fixed = decoder.limit, of_context(0).nbytes
    if limit and (settings.context or 0) > limit:
        raise ModelError(f"--context goes past the model's limit of {limit}.")
    affordable = int((settings.cache_bytes - fixed) / max(of_context(1).nbytes - fixed, 1))
    usual = limit or (_USUAL_SOURCE_LIMIT if decoder.encoded else 1 << 17)
    context = max(settings.context or min(usual, affordable), _SHORTEST_CONTEXT)
    if (needed := of_context(context).nbytes) > settings.cache_bytes:
        raise ModelError(
            f"The key-value cache needs {needed / 2**20:.1f} MB. Raise --cache-mb, or lower "
            "--slots or --context."
        )
    return of_context(context)


class _Planner:
    def __init__(
        self, model: Any, decoder: Decoder, layout: SlotLayout, source: Tensor | None
    ) -> None:
        self._decoder, self._layout, self._source = decoder, layout, source
        self._names = {id(weight): name for name, weight in named_weights(model).items()}
        self._constants: dict[str, Tensor] = {}

    def plan(self, device: Device) -> Plan:
        target, first = target_for(device.platform, kernels=True), self._record(ONE_TOKEN)
        shapes, count = [ONE_TOKEN, *self._other_shapes(first)], len(self._layout.states)
        started: dict[StepShape, Any] = {}
        with warmup_pool() as pool:
            for number, shape in enumerate(shapes, 1):
                log.info(
                    "Compiling %d of %d: %d rows of %d tokens", number, len(shapes), *shape[1:]
                )
                try:
                    recorded = first if shape == ONE_TOKEN else self._record(shape)
                except UnsupportedModel as error:
                    _do_without(shape, str(error))
                    continue
                source = recorded.source(f"{shape.kind}_step", target, count)
                weights = [*map(self._name_of, recorded.weights)]
                started[shape] = pool.submit(compile_source, source, device), weights
            allocation = _allocation(self._layout, is_lazy=target is WITH_KERNELS)
            started[ALLOCATION] = pool.submit(compile_source, allocation, device), []
            steps = {shape: Step(done.result(), names) for shape, (done, names) in started.items()}
        return Plan(self._layout, self._decoder.expected.shape[1], steps, self._constants)

    def _other_shapes(self, first: Recording) -> Iterator[StepShape]:
        layout = self._layout
        if self._source is not None:
            is_text = self._source.dim() == 1
            shortest = _SHORTEST_SOURCE if is_text else layout.source_length
            lengths = _growing(shortest, _SOURCE_FACTOR, layout.source_length)
            yield from (StepShape(ENCODE, 1, length) for length in lengths)
        rows = Rows(
            *first.graph.find_nodes(op="placeholder")[len(layout.states) :][: len(Rows._fields)]
        )
        if rows.start.users or (layout.can_rewind and not self._decoder.takes_positions):
            log.warning("The model takes its position from its cache: it runs token by token.")
            return
        if self._source is None:  # after a source, prompts are short
            yield StepShape(
                LAST, 1, min(_CHUNK if layout.can_rewind else _RECURRENT_CHUNK, layout.context // 2)
            )
        if layout.can_rewind:
            yield StepShape(EVERY, 1, min(_SCORED_CHUNK, layout.context // 2))
        yield from (
            StepShape(LAST, n, 1) for n in _growing(_ROW_FACTOR, _ROW_FACTOR, layout.slots) if n > 1
        )

    def _record(self, shape: StepShape) -> Recording:
        layout, decoder, count = self._layout, self._decoder, len(self._layout.states)
        held = [TensorSpec(layout.shape_of(state), state.stored_dtype) for state in layout.states]

        def run(*given: Tensor) -> list[Tensor]:
            if shape.kind == ENCODE:
                return decoder.encode(layout, given[:count], *given[count:])
            return decoder.step(layout, given[:count], Rows(*given[count:]), shape.kind == EVERY)

        with _blamed_on_the_model():
            recorded = recording.record(run, [*held, *self._inputs(shape)])
        read_slots_in_place(recorded.graph)
        fuse_rotary(recorded.graph)
        if reason := support.graph_refusal(recorded.graph):
            raise UnsupportedModel(reason)
        return recorded

    def _inputs(self, shape: StepShape) -> list[TensorSpec]:
        if shape.kind != ENCODE:
            return [TensorSpec(each, torch.int64) for each in Rows.shapes(*shape[1:])]
        assert self._source is not None
        sizes = (shape.tokens,) if self._source.dim() == 1 else self._source.shape
        return [TensorSpec((1, *sizes), self._source.dtype), *[TensorSpec((1,), torch.int64)] * 2]

    def _name_of(self, weight: Tensor) -> str:
        if id(weight) not in self._names:
            self._names[id(weight)] = name = f"constant {len(self._constants)}"
            self._constants[name] = weight
        return self._names[id(weight)]


def _growing(first: int, factor: int, last: int) -> list[int]:
    return [first, *_growing(first * factor, factor, last)] if first < last else [last]


def _allocation(layout: SlotLayout, *, is_lazy: bool) -> Source:
    """A program that returns the slots' states. Lazy ones are not written, and so not zero."""
    types = [(layout.shape_of(state), TO_NUMPY[state.stored_dtype]) for state in layout.states]
    outputs = [
        Output.contiguous(name_of(x.stored_dtype), layout.shape_of(x)) for x in layout.states
    ]

    def function() -> tuple[Sequence[jax.Array], Description]:
        arrays = unwritten(types) if is_lazy else [jnp.zeros(*each) for each in types]
        return arrays, Description(outputs, [])

    return Source("allocate_slots", Signature(()), function, lambda: (types, is_lazy))


def _do_without(shape: StepShape, reason: str) -> None:
    if shape == ONE_TOKEN or shape.kind == ENCODE:
        raise UnsupportedModel(reason)
    log.warning(
        "Generation is slower, with no step for %d rows of %d tokens: %s.", *shape[1:], reason
    )


def _slack(model: Any) -> float:
    """Narrow weights come with rounded activations, in which a small difference grows."""
    is_exact = all(
        x.itemsize >= 4 and x.dtype != torch.int32
        for x in named_weights(model).values()
        if x.dim() > 1 and x.dtype != torch.bool
    )
    return 1e-3 if is_exact else 0.15


class _Check:
    """Compares each step with the model's own logits, in the middle of a sequence."""

    def __init__(
        self,
        runner: ModelRunner,
        tokens: list[int],
        source: Tensor | None,
        expected: Tensor,
        slack: float,
    ) -> None:
        self._runner, self._source, self._slack = runner, source, slack
        self._tokens, self._expected = tokens[: runner.context], expected

    def drop_wrong_steps(self) -> None:
        steps = self._runner.plan.steps
        for shape in [shape for shape in steps if shape.kind in (LAST, EVERY)]:
            check: Callable[[StepShape], bool] = (
                self._has_rows_right if shape.rows > 1 else self._has_tokens_right
            )
            if not check(shape):
                _do_without(shape, "its steps give other logits than its forward")
                del steps[shape]

    def _start(self, slot: int, count: int) -> None:
        self._runner.reset_slot(slot, slot, 0, self._source)
        for at in range(count):
            self._runner.run([self._chunk(slot, at, at + 1)], ONE_TOKEN)

    def _chunk(self, slot: int, start: int, stop: int) -> TokenChunk:
        return TokenChunk(slot, start, self._tokens[start:stop])

    def _has_tokens_right(self, shape: StepShape) -> bool:
        self._start(0, 2)
        stop = min(2 + shape.tokens, len(self._tokens) - 1)
        own = self._runner.run([self._chunk(0, 2, stop)], shape)
        after = self._runner.run([self._chunk(0, stop, stop + 1)], ONE_TOKEN)
        return self._agrees(torch.cat([own, after]), [*range(stop - len(own), stop + 1)])

    def _has_rows_right(self, shape: StepShape) -> bool:
        known = {self._runner.slots - 1: 3, 0: 1}
        for slot, count in known.items():
            self._start(slot, count)
        logits = self._runner.run(
            [self._chunk(slot, at, at + 1) for slot, at in known.items()], shape
        )
        return self._agrees(logits, [*known.values()])

    def _agrees(self, logits: Tensor, positions: list[int]) -> bool:
        wanted = self._expected[positions]
        error, size = (x.nan_to_num(0, 0, 0).norm() for x in (logits - wanted, wanted))
        return bool(error <= self._slack * size)


@contextlib.contextmanager
def _blamed_on_the_model() -> Iterator[None]:
    try:
        yield
    except UnsupportedModel:
        raise
    except Exception as error:  # its own code may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedModel(f"its step cannot be traced ({reason})") from error
