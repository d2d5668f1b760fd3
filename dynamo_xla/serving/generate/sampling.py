"""Choosing one sequence's next token."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_xla.integrations.chat import Generation, Processor

#: OpenAI's stand-in for a token that cannot occur. JSON has no infinity.
_LEAST_LOGPROB = -9999.0
_SHIFTS = "logit_bias", "presence_penalty", "frequency_penalty"


class Logprobs(NamedTuple):
    """A token's log-probability and its likeliest rivals, before any logits processor."""

    token: int
    #: None for a prompt's first token.
    logprob: float | None
    top: Sequence[tuple[int, float]]
    #: Where the token's text starts in the answer, in characters.
    offset: int


class Sampler:
    def __init__(self, process: Processor | None, samples: bool, seed: int | None = None) -> None:
        self._process, self._samples = process, samples
        self._generator = torch.Generator()
        self._generator.manual_seed(secrets.randbits(63) if seed is None else seed)

    @classmethod
    def for_request(
        cls,
        task: Generation,
        request: Mapping[str, Any],
        lengths: tuple[int, int],
        seed: int | None,
    ) -> "Sampler":
        """`lengths` are those of the prompt, and of the whole."""
        bias, presence, frequency = (request.get(name) for name in _SHIFTS)
        biased = torch.tensor([*(bias or {})], dtype=torch.int64)
        amounts = torch.tensor([*(bias or {}).values()], dtype=torch.float32)

        def shifted(tokens: Tensor, logits: Tensor) -> Tensor:
            counts = tokens[0, lengths[0] :].bincount(minlength=logits.shape[1])
            shifts = -(presence or 0) * (counts > 0) - (frequency or 0) * counts.to(logits.dtype)
            return logits + shifts.index_add(0, biased, amounts)

        own = [shifted] if bias or presence or frequency else []
        return cls(*task.processors(request, lengths, own), seed)

    def choose(self, tokens: Sequence[int], logits: Tensor, banned: Collection[int] = ()) -> int:
        if banned:
            logits = logits.index_fill(0, torch.tensor([*banned]), -torch.inf)
        if self._process is not None:
            logits = self._process(torch.tensor([tokens]), logits[None])[0]
        token = int(logits.numpy().argmax())  # NaN counts as the largest
        if not logits[token].isfinite():
            raise FloatingPointError("the model's logits are not finite")
        if self._samples:
            token = int(torch.multinomial(logits.softmax(0), 1, generator=self._generator))
        return token


def logprobs(logits: Tensor, token: int, count: int, offset: int) -> Logprobs:
    values = logits.log_softmax(0).clamp(min=_LEAST_LOGPROB)
    top = values.topk(min(count, len(values)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return Logprobs(token, float(values[token]), [*pairs], offset)
