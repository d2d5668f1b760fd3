"""Gathering concurrent requests into batches, for one thread that runs the model."""

import asyncio
import logging
import threading
import time
from dataclasses import dataclass, field

from dynamo_xla.executable import DataError
from dynamo_xla.serving.batch.engine import BatchItem, Engine
from dynamo_xla.serving.batch.specs import Tensors
from dynamo_xla.serving.settings import RequestError
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")
#: A batch that fills less of its bucket is cut to the bucket below; the rest go next.
_MIN_FILL = 0.8


@dataclass(eq=False)
class _Waiting:
    work: BatchItem
    result: "asyncio.Future[Tensors]"
    since: float = field(default_factory=time.monotonic)


class Batcher:
    def __init__(self, engine: Engine, max_wait: float, telemetry: Telemetry) -> None:
        self._engine, self._max_wait, self._telemetry = engine, max_wait, telemetry
        self._queue: list[_Waiting] = []
        self._changed = threading.Condition()
        self.stopping = False

    async def submit(self, work: BatchItem) -> Tensors:
        waiting = _Waiting(work, asyncio.get_running_loop().create_future())
        with self._changed:
            self._queue.append(waiting)
            self._changed.notify()
        try:
            return await waiting.result
        except asyncio.CancelledError:
            with self._changed:
                if waiting in self._queue:
                    self._queue.remove(waiting)
            raise

    def stop(self) -> None:
        with self._changed:
            self.stopping = True
            self._changed.notify()

    def work(self) -> None:
        """The model thread's loop."""
        while batch := self._next_batch():
            now = time.monotonic()
            for waiting in batch:
                self._telemetry.queue_seconds.observe(now - waiting.since)
            outcomes = self._outcomes([waiting.work for waiting in batch])
            loop = batch[0].result.get_loop()
            if not loop.is_closed():
                loop.call_soon_threadsafe(_deliver, batch, outcomes)

    def _next_batch(self) -> list[_Waiting]:
        with self._changed:
            while not self.stopping:
                if not self._queue:
                    self._changed.wait()
                    continue
                counts = self._engine.sizes.rows_at(self._queue[0].work.bucket)
                batch = self._fitting(counts[-1])
                rows = sum(waiting.work.rows for waiting in batch)
                patience = self._queue[0].since + self._max_wait - time.monotonic()
                if patience > 0 and self._engine.batching and rows < counts[-1]:
                    self._changed.wait(patience)
                    continue
                bucket = next(n for n in counts if n >= rows)
                smaller = [n for n in counts if batch[0].work.rows <= n < rows]
                if rows < _MIN_FILL * bucket and smaller:
                    batch = self._fitting(smaller[-1])
                self._queue = [waiting for waiting in self._queue if waiting not in batch]
                return batch
            return []

    def _fitting(self, room: int) -> list[_Waiting]:
        """The oldest request, and later ones of its length."""
        batch: list[_Waiting] = []
        for waiting in self._queue if self._engine.batching else self._queue[:1]:
            if waiting.work.bucket == self._queue[0].work.bucket and waiting.work.rows <= room:
                batch.append(waiting)
                room -= waiting.work.rows
        return batch

    def _outcomes(self, works: list[BatchItem]) -> list[Tensors | Exception]:
        try:
            with self._telemetry.compute_seconds.time():
                results: list[Tensors | Exception] = [*self._engine.run(works)]
        except Exception as error:  # it is the request's to report; the server goes on
            if len(works) == 1:
                return [_as_request_error(error)]
            half = len(works) // 2
            return self._outcomes(works[:half]) + self._outcomes(works[half:])
        self._telemetry.batch_rows.observe(sum(work.rows for work in works))
        return results


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, IndexError | ValueError) or isinstance(error.__context__, DataError):
        # Later lines hold paths and source text of the server.
        return RequestError("The model rejected the input: " + str(error).partition("\n")[0])
    log.error("The model failed", exc_info=error)
    return RequestError("The model failed. The server's log has the cause.", 500)


def _deliver(batch: list[_Waiting], outcomes: list[Tensors | Exception]) -> None:
    for waiting, outcome in zip(batch, outcomes, strict=True):
        if waiting.result.done():
            continue
        if isinstance(outcome, Exception):
            waiting.result.set_exception(outcome)
        else:
            waiting.result.set_result(outcome)
