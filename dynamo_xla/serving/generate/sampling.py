"""Choosing one sequence's next token."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_xla.integrations.chat import Generation

#: OpenAI's stand-in for a token that cannot occur. JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Logprobs(NamedTuple):
    """By the model's own scores, before any processing."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


class Sampler:
    def __init__(
        self,
        task: Generation,
        asked: Mapping[str, Any],
        lengths: tuple[int, int],
        seed: int | None,
    ) -> None:
        """`lengths` are those of the prompt, and of the whole."""
        self._bias: Mapping[int, float] = asked.get("logit_bias") or {}
        self._presence = asked.get("presence_penalty") or 0
        self._frequency = asked.get("frequency_penalty") or 0
        self._counts = Counter[int]()
        own = [self._shifted] if self._bias or self._presence or self._frequency else []
        self._process, self._samples = task.processors(asked, lengths, own)
        self._generator = torch.Generator()
        self._generator.manual_seed(secrets.randbits(63) if seed is None else seed)

    def _shifted(self, tokens: Tensor, scores: Tensor) -> Tensor:
        shifts = {token: -self._presence - self._frequency * n for token, n in self._counts.items()}
        for token, bias in self._bias.items():
            shifts[token] = shifts.get(token, 0) + bias
        places = torch.tensor([*shifts], dtype=torch.int64)
        return scores.index_add(1, places, torch.tensor([[*shifts.values()]], dtype=scores.dtype))

    def choose(self, tokens: Sequence[int], scores: Tensor) -> int:
        if self._process is not None:
            scores = self._process(torch.tensor([tokens]), scores[None])[0]
        token = int(scores.numpy().argmax())  # NaN counts as the largest
        if not scores[token].isfinite():
            raise FloatingPointError("the model's scores are not finite")
        if self._samples:
            token = int(torch.multinomial(scores.softmax(0), 1, generator=self._generator))
        self._counts[token] += 1
        return token


def logprobs(scores: Tensor, token: int, count: int) -> Logprobs:
    values = scores.log_softmax(0).clamp(min=_LEAST_LOGPROB)
    top = values.topk(min(count, len(values)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return Logprobs(token, float(values[token]), [*pairs])
