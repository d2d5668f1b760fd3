"""Continuous batching: sequences join and leave between tokens, on one thread."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

from torch import Tensor

from dynamo_xla.serving.generate import slots
from dynamo_xla.serving.generate.model_runner import ModelRunner, TokenChunk
from dynamo_xla.serving.generate.sequence import Sequence
from dynamo_xla.serving.generate.slots import Slot
from dynamo_xla.serving.settings import RequestError
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")
Batch = list[tuple[Slot, Sequence]]


class Scheduler:
    def __init__(self, runner: ModelRunner, share_prefixes: bool, telemetry: Telemetry) -> None:
        self._runner, self._share_prefixes, self._telemetry = runner, share_prefixes, telemetry
        self._slots = [Slot(number) for number in range(runner.slots)]
        self._waiting: deque[Sequence] = deque()
        self._changed, self._clock = threading.Condition(), itertools.count(1)
        self._stopping = False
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
            for batch, length in self._schedule():
                try:
                    logits = self._run(batch, length)
                except Exception as error:  # it is the requests' to report; the server goes on
                    _fail(batch, error)
                else:
                    self._sample(batch, logits)

    def _wait_for_work(self) -> bool:
        for slot in self._slots:
            slot.sequence = slot.sequence if slot.uncomputed else None
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or self._waiting or any(x.sequence for x in self._slots)
            )
        return not self._stopping

    def _schedule(self) -> Iterator[tuple[Batch, int]]:
        """One round: a prefill chunk of one prompt, and then a decode step of every answer."""
        while self._waiting and not all(slot.sequence for slot in self._slots):
            if (sequence := self._waiting.popleft()).is_active:
                self._assign_slot(sequence)
        running = [(slot, slot.sequence) for slot in self._slots if slot.sequence]
        if prefill := [pair for pair in running if pair[0].uncomputed > 1]:
            yield [min(prefill, key=lambda pair: pair[0].last_used)], self._runner.chunk
        decode = [pair for pair in running if pair[0].uncomputed == 1]
        for start in range(0, len(decode), self._runner.rows):
            yield decode[start : start + self._runner.rows], 1

    def _assign_slot(self, sequence: Sequence) -> None:
        slot, source, count = slots.choose(self._slots, sequence, self._share_prefixes)
        slot.sequence, slot.scope, slot.tokens = sequence, sequence.scope, sequence.tokens[:count]
        slot.prompt_length, sequence.cached_tokens = sequence.prompt_length, count
        self._telemetry.queue_seconds.observe(time.monotonic() - sequence.since)
        try:
            self._runner.reset_slot(slot.number, source.number, count)
        except Exception as error:
            _fail([(slot, sequence)], error)

    def _run(self, batch: Batch, length: int) -> Tensor:
        chunks = []
        for slot, sequence in batch:
            start = len(slot.tokens)
            chunks.append(TokenChunk(slot.number, start, sequence.tokens[start : start + length]))
        with self._telemetry.compute_seconds.time():
            logits = self._runner.run(chunks)
        self._telemetry.batch_rows.observe(len(chunks))
        self.steps += 1
        for (slot, _), chunk in zip(batch, chunks, strict=True):
            slot.tokens += chunk.tokens
            slot.last_used = next(self._clock)
        return logits

    def _sample(self, batch: Batch, logits: Tensor) -> None:
        telemetry = self._telemetry
        for (slot, sequence), own in zip(batch, logits, strict=True):
            if len(slot.tokens) < len(sequence.tokens):
                continue  # more prefill is to come
            try:
                output = sequence.sample(own)
            except Exception as error:
                _fail([(slot, sequence)], error)
                continue
            is_first, now = sequence.generated == 1, time.monotonic()
            waits = telemetry.first_token_seconds if is_first else telemetry.token_seconds
            waits.observe(now - sequence.since)
            sequence.since = now
            sequence.emit(output)


def _fail(batch: Batch, error: Exception) -> None:
    log.error("Generation failed", exc_info=error)
    for slot, sequence in batch:
        slot.tokens, sequence.finished = [], True
        sequence.emit(RequestError("The model failed. The server's log has the cause.", 500))
