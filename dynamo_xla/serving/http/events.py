"""An answer as server-sent events."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError

CLIENT_LEFT = 499
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class EventStream(Response):
    def __init__(self, messages: AsyncGenerator[Any, None]) -> None:
        super().__init__()
        self._messages, self._status = messages, 200
        #: Told the status that the stream has ended with.
        self.on_end: Callable[[int], None] = lambda status: None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await bodies.unless_client_leaves(receive, self._send_all(send))
        except ClientDisconnect:
            self._status = CLIENT_LEFT
        finally:
            self.on_end(self._status)

    async def _send_all(self, send: Send) -> None:
        async def event(data: bytes, more: bool = True) -> None:
            body = b"data: %s\n\n" % data
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            async with contextlib.aclosing(self._messages) as messages:
                async for message in messages:
                    await event(bodies.dump_json(message))
        except RequestError as error:
            self._status = error.status
            await event(bodies.dump_json({"error": bodies.openai_error(error)}))
        await event(b"[DONE]", more=False)
