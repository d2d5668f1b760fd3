"""The few executables that generation needs, and the cache that they update in place."""

import contextlib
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
from dynamo_xla.integrations.decoders import Decoder, Rows, obstacle
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes.slot_attention import read_slots_in_place
from dynamo_xla.model import ModelError
from dynamo_xla.runtime.memory import ahead, moves
from dynamo_xla.serving.settings import Settings, side_by_side

log = logging.getLogger("dynamo_xla.serving")
_CHUNK = 64
_SHORTEST_CONTEXT = 8
#: Each executable for decoding has this many times the rows of the one before.
_ROW_FACTOR = 8


class Unsteppable(Exception):
    """The model does not run in steps. The message says why."""


class Feed(NamedTuple):
    """Tokens to add to one slot, from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class Steps:
    def __init__(self, model: Any, settings: Settings) -> None:
        with _blamed_on_the_model():
            if reason := obstacle(model):
                raise Unsteppable(reason)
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
        #: The most tokens that one sequence may be fed at once, and the most sequences.
        self.chunk, self.rows = min(_CHUNK, self.context // 2), self.slots
        self._runs: dict[tuple[int, int], Callable[..., Sequence[Tensor]]] = {}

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
        with side_by_side() as pool:
            for number, shape in enumerate(shapes, 1):
                log.info("Compiling %d of %d: %d rows of %d tokens", number, len(shapes), *shape)
                self._runs[shape] = self._runnable(self._record(*shape) if done else first)
                done.append(pool.submit(self._run, shape, []))
            for each in done:
                each.result()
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

    def run(self, feeds: Sequence[Feed]) -> Tensor:
        """Scores for each feed's next token. Give one feed, or several of one token each."""
        length = len(feeds[0].tokens)
        shape = min(s for s in self._runs if s[0] >= len(feeds) and s[1] >= length)
        return self._run(shape, feeds)[: len(feeds)]

    def _run(self, shape: tuple[int, int], feeds: Sequence[Feed]) -> Tensor:
        on_host = self._settings.device is None
        with torch.no_grad(), contextlib.nullcontext() if on_host else ahead.leaving_state([], []):
            return self._runs[shape](*self._caches, *self._rows(shape, feeds))[0]

    def _rows(self, shape: tuple[int, int], feeds: Sequence[Feed]) -> Rows:
        """A short feed repeats its last token in its last place, which changes nothing.

        Spare rows write to the last position. No sequence reads that: its last token is not fed.
        """
        ends = [feed.start + len(feed.tokens) for feed in feeds] + [0] * (shape[0] - len(feeds))
        feeds = [*feeds, *[Feed(0, self.context - 1, [0])] * (shape[0] - len(feeds))]
        places = [[min(i, len(feed.tokens) - 1) for i in range(shape[1])] for feed in feeds]
        pairs = [*zip(feeds, places, strict=True)]
        return Rows(
            torch.tensor([[feed.tokens[i] for i in row] for feed, row in pairs]),
            torch.tensor([[feed.start + i for i in row] for feed, row in pairs]),
            torch.tensor([feed.slot for feed in feeds]),
            torch.tensor(ends),
            torch.tensor(feeds[0].start),
        )

    def _check_against_eager(self) -> None:
        """Through every kind of step, with rows at different positions."""
        tokens = [(7 * i + 5) % self.vocabulary for i in range(5)]
        expected, last = self._decoder.in_eager(tokens), self.slots - 1
        known = {last: 4, 0: 2} if self.rows > 1 else {last: 4}
        for slot, count in known.items():
            for start in range(0, count, self.chunk):
                self.run([Feed(slot, start, tokens[start : min(start + self.chunk, count)])])
        scores = self.run([Feed(slot, at, [tokens[at]]) for slot, at in known.items()])
        wanted = expected[[*known.values()]]
        slack = 0.15 if self._caches[0].itemsize < 4 else 1e-3
        if (
            not (scores - wanted).nan_to_num(0, 0, 0).norm()
            <= slack * wanted.nan_to_num(0, 0, 0).norm()
        ):
            raise Unsteppable("its steps give other scores than its forward")


@contextlib.contextmanager
def _blamed_on_the_model() -> Iterator[None]:
    try:
        yield
    except Unsteppable:
        raise
    except Exception as error:  # its own code may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise Unsteppable(f"its step cannot be traced ({reason})") from error


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, settings: Settings) -> Tensor:
    if settings.device is None and storages.can_move_memory():
        return moves.zeros_in_xla(shape, dtype, devices.own_cpu())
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
