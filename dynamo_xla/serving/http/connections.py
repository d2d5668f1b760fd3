"""Closing connections that get nowhere: half a header, or an answer that nobody reads."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

_HEADER_SECONDS = 10
_LOOK_EVERY = 0.25


async def close_stalled(connections: Collection[Any], timeout: float) -> None:
    """Watches uvicorn's connections until it is cancelled."""
    seen: dict[Any, tuple[Any, float]] = {}
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        now, before, seen = time.monotonic(), seen, {}
        for connection in [*connections]:
            unsent, request = connection.transport.get_write_buffer_size(), connection.cycle
            if not unsent and request is not None and not request.response_complete:
                continue  # the route's own timeout holds
            state = request, unsent
            earlier, since = before.get(connection, (None, now))
            seen[connection] = state, since if earlier == state else now
            if now - seen[connection][1] > (timeout if unsent else _HEADER_SECONDS):
                connection.transport.abort()
