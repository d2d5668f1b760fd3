"""One text that is being generated, and what each of its tokens adds to the answer."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dynamo_xla.serving.generate import sampling
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from dynamo_xla.serving.generate.drafting import Drafter
from dynamo_xla.serving.generate.replies import Delta, Reply
from dynamo_xla.serving.generate.sampling import Logprobs, Sampler


class TokenOutput(NamedTuple):
    delta: Delta
    #: The token's, after the prompt's if those are asked for.
    logprobs: list[Logprobs]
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
    end_tokens: Collection[int]
    sampler: Sampler
    detokenizer: Detokenizer
    #: Called on the scheduler's thread.
    emit: Callable[[TokenOutput | Exception], None]
    #: Set by the request when it no longer wants the answer.
    aborted: threading.Event
    reply: Reply = field(default_factory=Reply)
    min_tokens: int = 0
    top_logprobs: int | None = None
    scope: CacheScope = field(default_factory=CacheScope)
    #: An encoder's input: tokens, or features of audio.
    source: Tensor | None = None
    #: If the prompt's logprobs are wanted: where each of its tokens starts, and the text's end.
    prompt_offsets: list[int] | None = None
    finished: bool = False
    generated: int = 0
    #: Tokens of the prompt that needed no prefill.
    cached_tokens: int = 0
    since: float = field(default_factory=time.monotonic)
    drafter: Drafter = field(default_factory=Drafter)
    _unsent: list[Logprobs] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.generated

    @property
    def is_active(self) -> bool:
        return not (self.finished or self.aborted.is_set())

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_offsets is not None

    @property
    def reuses_cache(self) -> bool:
        return self.source is None and not self.scores_prompt

    def guess(self, most: int) -> list[int]:
        return self.drafter.guess(self.tokens, min(most, self.max_tokens - self.generated - 1))

    def score(self, position: int, logits: Tensor) -> None:
        """Take the logits for the prompt's token at `position`."""
        if self.prompt_offsets is not None:
            token, offset = self.tokens[position], self.prompt_offsets[position]
            self._unsent.append(sampling.logprobs(logits, token, self.top_logprobs or 0, offset))

    def sample(self, logits: Tensor) -> TokenOutput:
        """Append the next token."""
        logprobs, self._unsent, offset = self._unsent, [], self.detokenizer.length
        if self.prompt_offsets is not None:
            offset += self.prompt_offsets[-1]
            logprobs[:0] = [] if self.generated else [Logprobs(self.tokens[0], None, (), 0)]
        if not self.max_tokens:
            self.finished = True
            return TokenOutput(Delta(), logprobs, "length")
        may_stop = self.generated >= self.min_tokens and not self.reply.awaits_grammar
        allowed = self.reply.allowed(logits)
        token = self.sampler.choose(self.tokens, allowed, () if may_stop else self.end_tokens)
        self.tokens.append(token)
        self.generated += 1
        is_complete, is_end = self.reply.consume(token), token in self.end_tokens
        is_last = is_complete or is_end or self.generated >= self.max_tokens
        may_stop = may_stop and not self.reply.is_calling
        text = self.detokenizer.add(None if is_end else token, is_last=is_last, may_stop=may_stop)
        self.finished = is_last or self.detokenizer.has_stopped
        delta = self.reply.read(text, is_last=self.finished)
        if self.top_logprobs is not None and not is_end:
            logprobs.append(sampling.logprobs(logits, token, self.top_logprobs, offset))
        if is_complete or is_end or self.detokenizer.has_stopped or self.reply.is_over:
            self.finished = True
            return TokenOutput(delta, logprobs, "tool_calls" if self.reply.calls else "stop")
        return TokenOutput(delta, logprobs, "length" if self.finished else None)
