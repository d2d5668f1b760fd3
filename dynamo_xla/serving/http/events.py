"""An answer as server-sent events."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError

CLIENT_LEFT = 499
#: Without the second, nginx would hold the events back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(StreamingResponse):
    def __init__(self, messages: AsyncGenerator[Any, None]) -> None:
        self._messages, self._outcome = messages, CLIENT_LEFT
        super().__init__(self._events(), headers=_HEADERS, media_type="text/event-stream")
        #: Told the status that the stream has ended with.
        self.on_end: Callable[[int], None] = lambda status: None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._messages):
                await super().__call__(scope, receive, send)
        finally:
            self.on_end(self._outcome)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        try:
            async for message in self._messages:
                yield b"data: %s\n\n" % bodies.dump_json(message)
            self._outcome = 200
        except RequestError as error:
            self._outcome = error.status
            yield b"data: %s\n\n" % bodies.dump_json({"error": bodies.openai_error(error)})
        yield b"data: [DONE]\n\n"
