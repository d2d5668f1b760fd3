"""Continuous batching: sequences join and leave between tokens, on one thread."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dynamo_xla.serving.generate import sampling
from dynamo_xla.serving.generate.sampling import Logprobs, Sampler
from dynamo_xla.serving.generate.steps import Feed, Steps
from dynamo_xla.serving.generate.text import GrowingText
from dynamo_xla.serving.settings import RequestError
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")


class Produced(NamedTuple):
    """What one token adds to an answer."""

    text: str
    logprobs: Logprobs | None
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    #: The prompt, and then the answer so far.
    tokens: list[int]
    max_tokens: int
    sampler: Sampler
    text: GrowingText
    top_logprobs: int | None
    #: Called on the scheduler's thread.
    emit: Callable[[Produced | Exception], None] = lambda part: None
    is_over: bool = False
    generated: int = 0
    #: Tokens of the prompt that were in the cache.
    reused: int = 0
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Slot:
    number: int
    #: The tokens whose keys it holds. They outlast the job, for the conversation's next turn.
    held: list[int] = field(default_factory=list)
    job: Job | None = None
    last_fed: int = 0

    @property
    def unread(self) -> int:
        return len(self.job.tokens) - len(self.held) if self.job and not self.job.is_over else 0


class Scheduler:
    def __init__(self, steps: Steps, end_tokens: Collection[int], telemetry: Telemetry) -> None:
        self._steps, self._end_tokens, self._telemetry = steps, end_tokens, telemetry
        self._slots = [_Slot(number) for number in range(steps.slots)]
        self._waiting: deque[Job] = deque()
        self._changed, self._clock = threading.Condition(), itertools.count(1)
        self._stopping = False
        telemetry.slots_in_use.set_function(lambda: sum(x.job is not None for x in self._slots))

    def submit(self, jobs: Sequence[Job]) -> None:
        """To withdraw a job, set its `is_over`."""
        with self._changed:
            self._waiting += jobs
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def work(self) -> None:
        """Each round reads one chunk of one prompt, and adds a token to every answer."""
        while self._wait_for_work():
            reading = [slot for slot in self._slots if slot.unread > 1]
            if reading:
                self._advance([min(reading, key=lambda slot: slot.last_fed)], self._steps.chunk)
            answering = [slot for slot in self._slots if slot.unread == 1]
            for start in range(0, len(answering), self._steps.rows):
                self._advance(answering[start : start + self._steps.rows], 1)

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not self._stopping:
                for slot in self._slots:
                    slot.job = slot.job if slot.unread else None
                self._waiting = deque(job for job in self._waiting if not job.is_over)
                while self._waiting and any(slot.job is None for slot in self._slots):
                    self._seat(self._waiting.popleft())
                if any(slot.job for slot in self._slots):
                    return True
                self._changed.wait()
            return False

    def _seat(self, job: Job) -> None:
        """In the slot whose text it continues, or else in the one that has been idle longest."""
        shared = {
            slot: _common_length(slot.held, job.tokens[:-1])
            for slot in self._slots
            if slot.job is None
        }
        continued = [slot for slot, count in shared.items() if 2 * count > len(slot.held)]
        idlest = min(shared, key=lambda slot: slot.last_fed)
        slot = max(continued, key=shared.__getitem__, default=idlest)
        slot.job, job.reused = job, shared[slot]
        del slot.held[job.reused :]
        self._telemetry.queue_seconds.observe(time.monotonic() - job.since)

    def _advance(self, slots: Sequence[_Slot], most: int) -> None:
        jobs = [slot.job for slot in slots if slot.job]
        feeds = [
            Feed(slot.number, len(slot.held), job.tokens[len(slot.held) : len(slot.held) + most])
            for slot, job in zip(slots, jobs, strict=True)
        ]
        try:
            with self._telemetry.compute_seconds.time():
                scores = self._steps.run(feeds)
        except Exception as error:  # it is the requests' to report; the server goes on
            for slot, job in zip(slots, jobs, strict=True):
                _fail(slot, job, error)
            return
        self._telemetry.batch_rows.observe(len(feeds))
        for slot, job, feed, own in zip(slots, jobs, feeds, scores, strict=True):
            slot.held += feed.tokens
            slot.last_fed = next(self._clock)
            try:
                if len(slot.held) == len(job.tokens):
                    self._add_token(job, own)
            except Exception as error:
                _fail(slot, job, error)

    def _add_token(self, job: Job, scores: Tensor) -> None:
        token, telemetry = job.sampler.choose(job.tokens, scores), self._telemetry
        job.tokens.append(token)
        job.generated += 1
        has_ended, is_full = token in self._end_tokens, job.generated >= job.max_tokens
        text = job.text.add(None if has_ended else token, is_last=has_ended or is_full)
        reason = "stop" if has_ended or job.text.has_stopped else "length" if is_full else None
        logprobs = None
        if job.top_logprobs is not None and not has_ended:
            logprobs = sampling.logprobs(scores, token, job.top_logprobs)
        waits = telemetry.first_token_seconds if job.generated == 1 else telemetry.token_seconds
        waits.observe((now := time.monotonic()) - job.since)
        job.since = now
        if reason is not None:
            job.is_over = True
        job.emit(Produced(text, logprobs, reason))


def _fail(slot: _Slot, job: Job, error: Exception) -> None:
    log.error("Generation failed", exc_info=error)
    slot.held, job.is_over = [], True
    job.emit(RequestError("The model failed. The server's log has the cause.", 500))


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
