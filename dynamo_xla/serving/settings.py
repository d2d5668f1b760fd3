"""The server's settings, and the error that becomes a response."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    freeze: bool
    max_batch: int
    max_wait: float
    lengths: Sequence[int] | None
    max_queue: int
    max_body: int
    timeout: float
    api_key: str | None


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def shown(value: object) -> str:
    """A client's value for an error message, cut short."""
    text = repr(value) if not isinstance(value, list | dict) else f"a {type(value).__name__}"
    return text if len(text) <= 60 else f"{text[:57]}..."
