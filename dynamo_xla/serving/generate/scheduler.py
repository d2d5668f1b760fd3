"""Continuous batching: sequences join and leave between tokens, on one thread."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from dynamo_xla.serving.generate import slots
from dynamo_xla.serving.generate.model_runner import ModelRunner, StatesLost, TokenChunk
from dynamo_xla.serving.generate.plan import EVERY, StepShape
from dynamo_xla.serving.generate.sequence import Sequence
from dynamo_xla.serving.generate.slots import Slot
from dynamo_xla.serving.settings import RequestError, Settings
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")
_FAILED = "The model failed. The server's log has the cause."


class Row(NamedTuple):
    slot: Slot
    sequence: Sequence
    #: What the model reads: the sequence's next tokens, and after those any guessed ones.
    tokens: list[int]


class Scheduler:
    def __init__(self, runner: ModelRunner, settings: Settings, telemetry: Telemetry) -> None:
        self._runner, self._settings, self._telemetry = runner, settings, telemetry
        self._slots = [
            Slot(number, runner.plan.layout.can_rewind) for number in range(runner.slots)
        ]
        self._waiting: deque[Sequence] = deque()
        self._changed, self._clock = threading.Condition(), itertools.count(1)
        self._stopping = False
        self._guessing = runner.shape_for(tokens=2, every=True) if settings.speculates else None
        #: Rises while the model makes progress.
        self.steps = 0
        telemetry.slots_in_use.set_function(lambda: sum(bool(x.sequence) for x in self._slots))

    def submit(self, sequences: Iterable[Sequence]) -> None:
        with self._changed:
            self._waiting += sequences
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def work(self) -> None:
        """Schedule, run and sample, until `stop`."""
        while self._wait_for_work():
            for batch, shape in self._schedule():
                try:
                    logits = self._run(batch, shape)
                except Exception as error:  # it is the requests' to report; the server goes on
                    self._fail([row.slot for row in batch], error)
                else:
                    for row, own in zip(
                        batch, logits.split(len(logits) // len(batch)), strict=True
                    ):
                        self._sample(row, own)

    def _wait_for_work(self) -> bool:
        for slot in self._slots:
            slot.sequence = slot.sequence if slot.uncomputed else None
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or self._waiting or any(x.sequence for x in self._slots)
            )
        return not self._stopping

    def _schedule(self) -> Iterator[tuple[list[Row], StepShape]]:
        """One round: a prefill chunk of one prompt, and then a decode step of every answer."""
        while self._waiting and not all(slot.sequence for slot in self._slots):
            if (sequence := self._waiting.popleft()).is_active:
                self._assign_slot(sequence)
        if prefill := [slot for slot in self._slots if slot.uncomputed > 1]:
            slot = min(prefill, key=lambda slot: slot.last_used)
            every = bool(slot.sequence and slot.sequence.scores_prompt)
            shape = self._runner.shape_for(tokens=slot.uncomputed, every=every)
            yield _rows([slot], shape.tokens), shape
        decode = [slot for slot in self._slots if slot.uncomputed == 1]
        if len(decode) == 1 and self._guessing and self._guessing.kind == EVERY:
            (row,) = _rows(decode, 1)
            if guess := row.sequence.guess(self._guessing.tokens - 1):
                yield [row._replace(tokens=row.tokens + guess)], self._guessing
                return
        while decode:
            shape = self._runner.shape_for(rows=len(decode))
            yield _rows(decode[: shape.rows], 1), shape
            decode = [slot for slot in decode[shape.rows :] if slot.uncomputed == 1]

    def _assign_slot(self, sequence: Sequence) -> None:
        slot, origin, count = slots.choose(self._slots, sequence, self._settings.share_prefixes)
        slot.sequence, slot.scope, slot.tokens = sequence, sequence.scope, sequence.tokens[:count]
        slot.prompt_length, sequence.cached_tokens = sequence.prompt_length, count
        self._telemetry.queue_seconds.observe(time.monotonic() - sequence.since)
        try:
            self._runner.reset_slot(slot.number, origin.number, count, sequence.source)
            self.steps += 1
        except Exception as error:
            self._fail([slot], error)

    def _run(self, batch: list[Row], shape: StepShape) -> Tensor:
        chunks = [TokenChunk(slot.number, len(slot.tokens), tokens) for slot, _, tokens in batch]
        started = time.perf_counter()
        logits = self._runner.run(chunks, shape)
        self._telemetry.compute_seconds.observe(time.perf_counter() - started)
        self._telemetry.batch_rows.observe(len(chunks))
        self.steps += 1
        return logits

    def _sample(self, row: Row, logits: Tensor) -> None:
        """`logits` are those after the row's last tokens. A wrong guess voids the rest."""
        (slot, sequence, tokens), known = row, len(row.sequence.tokens)
        slot.tokens, slot.last_used = slot.tokens + tokens[: -len(logits)], next(self._clock)
        guessed = len(slot.tokens) + len(logits) > known
        try:
            for token, own in zip(tokens[-len(logits) :], logits, strict=True):
                if sequence.finished or sequence.tokens[len(slot.tokens)] != token:
                    break
                slot.tokens.append(token)
                if len(slot.tokens) < len(sequence.tokens):
                    sequence.score(len(slot.tokens), own)
                else:
                    self._emit(sequence, own)
        except Exception as error:
            self._fail([slot], error)
        if guessed:
            sequence.drafter.learn(accepted := max(len(slot.tokens) - known, 0))
            self._telemetry.guessed_tokens.inc(len(tokens) - 1)
            self._telemetry.accepted_tokens.inc(accepted)

    def _emit(self, sequence: Sequence, logits: Tensor) -> None:
        output, telemetry, now = sequence.sample(logits), self._telemetry, time.monotonic()
        waits = (
            telemetry.first_token_seconds if sequence.generated <= 1 else telemetry.token_seconds
        )
        waits.observe(now - sequence.since)
        sequence.since = now
        sequence.emit(output)

    def _fail(self, failed: list[Slot], error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("Generation failed", exc_info=error)
        for slot in self._slots if isinstance(error, StatesLost) else failed:
            slot.tokens = []
            if slot.sequence:
                slot.sequence.finished = True
                slot.sequence.emit(
                    error if isinstance(error, RequestError) else RequestError(_FAILED, 500)
                )


def _rows(chosen: list[Slot], count: int) -> list[Row]:
    running = [(slot, slot.sequence, len(slot.tokens)) for slot in chosen if slot.sequence]
    return [Row(slot, own, own.tokens[start : start + count]) for slot, own, start in running]
