"""Choosing one sequence's next token."""

import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_xla.integrations.chat import Generation

#: OpenAI's stand-in for a token that cannot occur. JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Logprobs(NamedTuple):
    """A token's log-probability and its likeliest rivals, before any logits processor."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]
    #: Where the token's text starts in the answer, in characters.
    offset: int


class Sampler:
    def __init__(
        self,
        task: Generation,
        request: Mapping[str, Any],
        lengths: tuple[int, int],
        seed: int | None,
    ) -> None:
        """`lengths` are those of the prompt, and of the whole."""
        self._bias: Mapping[int, float] = request.get("logit_bias") or {}
        self._presence = request.get("presence_penalty") or 0
        self._frequency = request.get("frequency_penalty") or 0
        self._counts = Counter[int]()
        own = [self._shifted] if self._bias or self._presence or self._frequency else []
        self._process, self._samples = task.processors(request, lengths, own)
        self._generator = torch.Generator()
        self._generator.manual_seed(secrets.randbits(63) if seed is None else seed)

    def _shifted(self, tokens: Tensor, logits: Tensor) -> Tensor:
        shifts = {token: -self._presence - self._frequency * n for token, n in self._counts.items()}
        for token, bias in self._bias.items():
            shifts[token] = shifts.get(token, 0) + bias
        places = torch.tensor([*shifts], dtype=torch.int64)
        return logits.index_add(1, places, torch.tensor([[*shifts.values()]], dtype=logits.dtype))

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
        self._counts[token] += 1
        return token


def logprobs(logits: Tensor, token: int, count: int, offset: int) -> Logprobs:
    values = logits.log_softmax(0).clamp(min=_LEAST_LOGPROB)
    top = values.topk(min(count, len(values)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return Logprobs(token, float(values[token]), [*pairs], offset)
