"""One request's sequences, and the queue that brings their tokens to the event loop."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator
from typing import Any

from dynamo_xla.serving.generate.scheduler import Scheduler
from dynamo_xla.serving.generate.sequence import Sequence, TokenOutput
from dynamo_xla.serving.settings import RequestError


class Choices:
    def __init__(self, scheduler: Scheduler, timeout: float, *, is_streamed: bool) -> None:
        self.sequences: list[Sequence] = []
        self._scheduler, self._timeout, self._is_streamed = scheduler, timeout, is_streamed
        self._aborted, self._queue = threading.Event(), asyncio.Queue[Any]()
        self._loop = asyncio.get_running_loop()
        #: Outputs wait here until they are needed. Waking the event loop costs the model a core.
        self._held: list[tuple[int, TokenOutput | Exception]] = []

    def add(self, **fields: Any) -> Sequence:
        emit = functools.partial(self._emit, len(self.sequences))
        self.sequences.append(Sequence(**fields, emit=emit, aborted=self._aborted))
        return self.sequences[-1]

    def _emit(self, index: int, output: TokenOutput | Exception) -> None:
        self._held.append((index, output))
        if self._is_streamed or isinstance(output, Exception) or output.finish_reason:
            held, self._held = self._held, []
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._queue.put_nowait, held)

    async def outputs(self) -> AsyncGenerator[tuple[int, TokenOutput], None]:
        """Run the sequences. They stop when this generator is closed."""
        unfinished = len(self.sequences)
        self._scheduler.submit(self.sequences)
        try:
            while unfinished:
                for index, output in await self._next_outputs():
                    if isinstance(output, Exception):
                        raise output
                    unfinished -= output.finish_reason is not None
                    yield index, output
        finally:
            self._aborted.set()

    async def whole(self) -> list[list[TokenOutput]]:
        answers: list[list[TokenOutput]] = [[] for _ in self.sequences]
        async with contextlib.aclosing(self.outputs()) as outputs:
            async for index, output in outputs:
                answers[index].append(output)
        return answers

    async def _next_outputs(self) -> Any:
        """Wait for as long as the model makes progress, if only with other requests."""
        steps = None
        while steps != (steps := self._scheduler.steps):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    return await self._queue.get()
        raise RequestError(f"The model has not finished a step in {self._timeout:g} s.", 504)
