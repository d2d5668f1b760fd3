"""The slots of the KV cache, and which cached prefixes a request may reuse.

A cache hit shows in `usage` and in timing, so a hit must tell a client nothing that it did not
send. An eviction shows too: which slot is overwritten never depends on another client's text.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dynamo_xla.serving.generate.sequence import CacheScope, Sequence


@dataclass(eq=False)
class Slot:
    number: int
    #: Whether its state serves any prefix of its tokens. A recurrent one serves only the whole.
    can_rewind: bool = True
    #: The tokens whose keys it holds. They outlast the sequence, for the conversation's next turn.
    tokens: list[int] = field(default_factory=list)
    #: Of the sequence that wrote them.
    prompt_length: int = 0
    scope: CacheScope = field(default_factory=CacheScope)
    sequence: Sequence | None = None
    last_used: int = 0

    @property
    def uncomputed(self) -> int:
        """The sequence's tokens that the model has not read yet."""
        sequence = self.sequence
        return len(sequence.tokens) - len(self.tokens) if sequence and sequence.is_active else 0

    def is_shared_with(self, scope: CacheScope, share_all: bool) -> bool:
        """Whether a request of this scope may learn how much of its prompt is here."""
        return scope.salt == self.scope.salt and (
            share_all or scope.salt is not None or scope.key == self.scope.key is not None
        )

    def reusable(self, sequence: Sequence, share_all: bool) -> int:
        """How many tokens of its prompt `sequence` may take from this slot."""
        if not sequence.reuses_cache:
            return 0
        common = _common_length(self.tokens, sequence.tokens)
        if not self.is_shared_with(sequence.scope, share_all):
            if sequence.scope.salt != self.scope.salt or common < self.prompt_length:
                return 0
            if common < len(self.tokens) or self.sequence:
                common = self.prompt_length  # a part of an answer is as private as one of a prompt
        common = min(common, len(sequence.tokens) - 1)  # the last token's logits are needed
        return common if self.can_rewind or common == len(self.tokens) else 0


def choose(slots: list[Slot], sequence: Sequence, share_all: bool) -> tuple[Slot, Slot, int]:
    """The slot to run in, the slot to take a prefix from, and that prefix's length."""
    counts = {slot: slot.reusable(sequence, share_all) for slot in slots}
    free = [slot for slot in slots if slot.sequence is None]
    continued = [
        slot
        for slot in free
        if slot.is_shared_with(sequence.scope, share_all) and 2 * counts[slot] > len(slot.tokens)
    ]
    oldest = min(free, key=lambda slot: slot.last_used)
    target = max(continued, key=counts.__getitem__, default=oldest)
    origin = max([target, *slots], key=counts.__getitem__)
    return target, origin, counts[origin]


def _common_length(first: list[int], second: list[int]) -> int:
    pairs: Iterable[tuple[int, int]] = zip(first, second, strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
