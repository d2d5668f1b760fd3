"""Prompt-lookup speculation: guessing that a text goes on as it did after the same tokens before.

One step then reads all the guessed tokens. Each token is still sampled from the model's own
logits, and the guess counts only as far as they agree, so the text does not change.
"""

from collections.abc import Sequence

_NGRAM = 3
#: A guess costs about as much as so many steps. One that gains less asks for a longer match.
_COST, _LONGEST_MATCH = 2, 16


class Drafter:
    def __init__(self) -> None:
        #: For each n-gram, the position after its latest occurrence.
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed, self._match = _NGRAM, _NGRAM + 1

    def guess(self, tokens: Sequence[int], count: int) -> list[int]:
        """Up to `count` next tokens. `tokens` only grows from call to call."""
        for end in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        at = self._after.get(tuple(tokens[-_NGRAM:]), 0)
        if at < self._match or tokens[at - self._match : at] != tokens[-self._match :]:
            return []
        period = len(tokens) - at
        return [tokens[at + n % period] for n in range(count)]

    def learn(self, accepted: int) -> None:
        """Take in how many tokens of a guess were right."""
        longer = min(self._match + 2, _LONGEST_MATCH)
        self._match = longer if accepted < _COST else max(self._match - 1, _NGRAM)
