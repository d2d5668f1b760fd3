"""The prefill and decode executables, and the KV cache that they update in place."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_xla import devices
from dynamo_xla.compat import storages
from dynamo_xla.frontend import recording
from dynamo_xla.frontend.options import Options
from dynamo_xla.integrations.decoders import Decoder, Rows, unsupported_reason
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes.slot_attention import read_slots_in_place
from dynamo_xla.model import ModelError
from dynamo_xla.runtime.memory import cpu_storage, writeback
from dynamo_xla.serving.settings import Settings, warmup_pool

log = logging.getLogger("dynamo_xla.serving")
_CHUNK = 64
_SHORTEST_CONTEXT = 8
#: Each executable for decoding has this many times the rows of the one before.
_ROW_FACTOR = 8


class UnsupportedModel(Exception):
    """The model cannot generate on a shared KV cache. The message says why."""


class TokenChunk(NamedTuple):
    """Tokens to add to one slot, from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class ModelRunner:
    def __init__(self, model: Any, settings: Settings) -> None:
        with _blamed_on_the_model():
            if reason := unsupported_reason(model):
                raise UnsupportedModel(reason)
            decoder = Decoder(model)
        self._decoder, self._settings = decoder, settings
        self.slots, self.vocabulary = settings.slots, decoder.vocabulary
        per_token = sum(entry.nbytes for entry in decoder.entries)
        #: The most tokens of a prompt and its answer together.
        self.context = _context(settings, decoder.limit, per_token)
        self._caches = [
            _zeros((self.slots, x.shape[1], self.context, x.shape[3]), x.dtype, settings)
            for x in decoder.entries
        ]
        megabytes = self.slots * self.context * per_token / 2**20
        log.info("%d slots of %d tokens take %.0f MB", self.slots, self.context, megabytes)
        #: The most tokens in a prefill step, and the most sequences in a decode step.
        self.chunk, self.rows = min(_CHUNK, self.context // 2), self.slots
        self._runs: dict[tuple[int, int], Callable[..., Sequence[Tensor]]] = {}
        #: For each slot, the end of the positions that steps have written.
        self._written = [0] * self.slots

    def warm_up(self) -> None:
        first = self._record(1, 1)
        weights = {x.data_ptr(): x.nbytes for x in first.weights}
        log.info("The weights take %.0f MB", sum(weights.values()) / 2**20)
        start = first.graph.find_nodes(op="placeholder")[len(self._caches) + len(Rows._fields) - 1]
        if start.users or not self._decoder.takes_positions:
            log.warning("The model takes its position from its cache: it runs token by token.")
            self.chunk = self.rows = 1
        shapes = [(1, 1), (1, self.chunk)]
        while shapes[-1][0] < self.rows:
            shapes.append((min(shapes[-1][0] * _ROW_FACTOR, self.rows), 1))
        shapes, done = [*dict.fromkeys(shapes)], list[Future[Any]]()
        with warmup_pool() as pool:
            for number, shape in enumerate(shapes, 1):
                log.info("Compiling %d of %d: %d rows of %d tokens", number, len(shapes), *shape)
                self._runs[shape] = self._runnable(self._record(*shape) if done else first)
                done.append(pool.submit(self._run, shape, []))
            for each in done:
                each.result()
        self.reset_slot(0, 0, 0)
        self._check_against_eager()

    def _record(self, count: int, length: int) -> recording.Recording:
        held = len(self._caches)
        inputs = [*self._caches, *self._rows((count, length), [])]
        with _blamed_on_the_model():
            recorded = recording.record(
                lambda *given: self._decoder.step(given[:held], Rows(*given[held:])),
                [TensorSpec(tuple(x.shape), x.dtype) for x in inputs],
                updated=held,
            )
        rows: Any = recorded.graph.find_nodes(op="placeholder")[held : len(inputs)]
        read_slots_in_place(recorded.graph, rows[2], rows[3])
        return recorded

    def _runnable(self, recorded: recording.Recording) -> Callable[..., Sequence[Tensor]]:
        settings = self._settings
        options = Options(freeze=settings.freeze)
        if settings.device is not None:
            options = Options(device=settings.device, resident=True)
        return recorded.compiled(settings.name, options)

    def run(self, chunks: Sequence[TokenChunk]) -> Tensor:
        """Logits for each chunk's next token. Give one chunk, or several of one token each."""
        length = len(chunks[0].tokens)
        shape = min(s for s in self._runs if s[0] >= len(chunks) and s[1] >= length)
        for slot, start, tokens in chunks:
            self._written[slot] = max(self._written[slot], start + len(tokens))
        return self._run(shape, chunks)[: len(chunks)]

    def reset_slot(self, slot: int, source: int, count: int) -> None:
        """Fill `slot` with the first `count` positions of `source`, and zeros after them.

        A mask is not enough to hide an earlier sequence: a weight of 0 times NaN is NaN.
        """
        if self._settings.device is not None:
            with writeback.defer_writeback([], []):
                self._reset_on_device(*self._caches, *map(torch.tensor, ([slot], [source], count)))
        else:
            for cache in self._caches:
                if source != slot:
                    cache[slot, :, :count] = cache[source, :, :count]
                cache[slot, :, count : self._written[slot]] = cache[slot, :, -1] = 0
        self._written[slot] = count

    @functools.cached_property
    def _reset_on_device(self) -> Callable[..., Sequence[Tensor]]:
        def reset(*given: Tensor) -> list[Tensor]:
            *caches, slot, source, count = given
            unused = torch.arange(self.context)[:, None] >= count
            return [x.index_put((slot,), x[source].masked_fill(unused, 0)) for x in caches]

        inputs = [*self._caches, *map(torch.tensor, ([0], [0], 0))]
        specs = [TensorSpec(tuple(x.shape), x.dtype) for x in inputs]
        return self._runnable(recording.record(reset, specs, updated=len(self._caches)))

    def _run(self, shape: tuple[int, int], chunks: Sequence[TokenChunk]) -> Tensor:
        on_host = self._settings.device is None
        with (
            torch.no_grad(),
            contextlib.nullcontext() if on_host else writeback.defer_writeback([], []),
        ):
            return self._runs[shape](*self._caches, *self._rows(shape, chunks))[0]

    def _rows(self, shape: tuple[int, int], chunks: Sequence[TokenChunk]) -> Rows:
        """Pad a chunk by repeating its last token and position. That cache write is idempotent.

        Spare rows write to the last position, which no sequence reaches.
        """
        ends = [chunk.start + len(chunk.tokens) for chunk in chunks] + [0] * (
            shape[0] - len(chunks)
        )
        chunks = [*chunks, *[TokenChunk(0, self.context - 1, [0])] * (shape[0] - len(chunks))]
        places = [[min(i, len(chunk.tokens) - 1) for i in range(shape[1])] for chunk in chunks]
        pairs = [*zip(chunks, places, strict=True)]
        return Rows(
            torch.tensor([[chunk.tokens[i] for i in row] for chunk, row in pairs]),
            torch.tensor([[chunk.start + i for i in row] for chunk, row in pairs]),
            torch.tensor([chunk.slot for chunk in chunks]),
            torch.tensor(ends),
            torch.tensor(chunks[0].start),
        )

    def _check_against_eager(self) -> None:
        """Compare prefill and decode steps with the model's own forward, with rows at different
        positions.
        """
        tokens = [(7 * i + 5) % self.vocabulary for i in range(5)]
        expected, last = self._decoder.in_eager(tokens), self.slots - 1
        known = {last: 4, 0: 2} if self.rows > 1 else {last: 4}
        for slot, count in known.items():
            for start in range(0, count, self.chunk):
                self.run([TokenChunk(slot, start, tokens[start : min(start + self.chunk, count)])])
        logits = self.run([TokenChunk(slot, at, [tokens[at]]) for slot, at in known.items()])
        wanted = expected[[*known.values()]]
        slack = 0.15 if self._caches[0].itemsize < 4 else 1e-3
        if (
            not (logits - wanted).nan_to_num(0, 0, 0).norm()
            <= slack * wanted.nan_to_num(0, 0, 0).norm()
        ):
            raise UnsupportedModel("its steps give other logits than its forward")


@contextlib.contextmanager
def _blamed_on_the_model() -> Iterator[None]:
    try:
        yield
    except UnsupportedModel:
        raise
    except Exception as error:  # its own code may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedModel(f"its step cannot be traced ({reason})") from error


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, settings: Settings) -> Tensor:
    if settings.device is None and storages.can_move_memory():
        return cpu_storage.zeros_in_xla(shape, dtype, devices.own_cpu())
    return torch.zeros(shape, dtype=dtype)


def _context(settings: Settings, limit: int | None, bytes_per_token: int) -> int:
    affordable = int(settings.cache_bytes / (settings.slots * bytes_per_token))
    context = settings.context or min(limit or affordable, affordable)
    if limit and context > limit:
        raise ModelError(f"--context goes past the model's limit of {limit}.")
    if max(context, _SHORTEST_CONTEXT) > affordable:
        needed = max(context, _SHORTEST_CONTEXT) * settings.slots * bytes_per_token / 2**20
        raise ModelError(
            f"The key-value cache needs {needed:.1f} MB. Raise --cache-mb, or lower --slots "
            "or --context."
        )
    return context
