"""One text that is being generated, and what each of its tokens adds to the answer."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dynamo_xla.serving.generate import sampling
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from dynamo_xla.serving.generate.sampling import Logprobs, Sampler


class TokenOutput(NamedTuple):
    text: str
    logprobs: Logprobs | None
    finish_reason: str | None


class CacheScope(NamedTuple):
    """A request's `cache_salt` and `prompt_cache_key`."""

    salt: str | None = None
    key: str | None = None


@dataclass(eq=False)
class Sequence:
    #: The prompt, and then the answer so far.
    tokens: list[int]
    max_tokens: int
    min_tokens: int
    end_tokens: Collection[int]
    sampler: Sampler
    detokenizer: Detokenizer
    top_logprobs: int | None
    scope: CacheScope
    #: Called on the scheduler's thread.
    emit: Callable[[TokenOutput | Exception], None]
    #: Set by the request when it no longer wants the answer.
    aborted: threading.Event
    finished: bool = False
    generated: int = 0
    #: Tokens of the prompt that needed no prefill.
    cached_tokens: int = 0
    since: float = field(default_factory=time.monotonic)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.generated

    @property
    def is_active(self) -> bool:
        return not (self.finished or self.aborted.is_set())

    def sample(self, logits: Tensor) -> TokenOutput:
        """Append the next token."""
        may_stop, offset = self.generated >= self.min_tokens, self.detokenizer.length
        token = self.sampler.choose(self.tokens, logits, () if may_stop else self.end_tokens)
        self.tokens.append(token)
        self.generated += 1
        has_ended, is_full = token in self.end_tokens, self.generated >= self.max_tokens
        text = self.detokenizer.add(
            None if has_ended else token, is_last=has_ended or is_full, may_stop=may_stop
        )
        has_stopped = has_ended or self.detokenizer.has_stopped
        self.finished = has_stopped or is_full
        logprobs = None
        if self.top_logprobs is not None and not has_ended:
            logprobs = sampling.logprobs(logits, token, self.top_logprobs, offset)
        return TokenOutput(text, logprobs, "stop" if has_stopped else "length" if is_full else None)
