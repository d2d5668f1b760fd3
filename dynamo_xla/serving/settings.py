"""The server's settings, and the error that becomes a response."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_MAX_COMPILES_AT_ONCE = 4


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    device: str | None
    freeze: bool
    max_batch: int
    max_wait: float
    lengths: Sequence[int] | None
    slots: int
    context: int | None
    cache_bytes: float
    share_prefixes: bool
    speculates: bool
    token_ids: str
    max_queue: int
    max_body: int
    timeout: float
    api_key: str | None


class RequestError(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        """OpenAI's form of an error has the field at fault as `param`, and a `code`."""
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def shown(value: object) -> str:
    """A client's value for an error message, cut short."""
    text = repr(value) if not isinstance(value, list | dict) else f"a {type(value).__name__}"
    return text if len(text) <= 60 else f"{text[:57]}..."


@contextlib.contextmanager
def warmup_pool() -> Iterator[ThreadPoolExecutor]:
    """Threads for a warm-up. XLA compiles one program while Python lowers the next."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES_AT_ONCE), "warm-up")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
