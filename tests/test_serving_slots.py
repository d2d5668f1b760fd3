"""What a client can learn from the KV cache's hits and evictions."""

import random
from types import SimpleNamespace

from dynamo_xla.serving.generate import slots
from dynamo_xla.serving.generate.sequence import CacheScope


class Cache:
    def __init__(self, share_all=False):
        self.slots, self.share_all, self.clock = [slots.Slot(n) for n in range(4)], share_all, 0

    def ask(self, prompt, answer=(9, 9), **scope):
        """The slot that the request gets, and its cached tokens."""
        sequence = SimpleNamespace(tokens=[*prompt], scope=CacheScope(**scope), reuses_cache=True)
        slot, source, count = slots.choose(self.slots, sequence, self.share_all)
        assert source.tokens[:count] == sequence.tokens[:count]
        slot.tokens, slot.prompt_length, slot.scope = (
            [*prompt, *answer],
            len(prompt),
            sequence.scope,
        )
        slot.last_used = self.clock = self.clock + 1
        return slot.number, count


def test_nothing_that_a_client_sees_depends_on_a_prompt_that_it_does_not_know():
    """Guesses may be planted before the other client's request, or tried after it."""

    def seen(secret, seed):
        cache, choose, observed = Cache(), random.Random(seed), []
        for _ in range(40):
            if choose.random() < 0.3:
                cache.ask([1, 1, *secret, 7])
            guess = [1, 1, *choose.choices([2, 3], k=choose.randint(0, 3))]
            observed.append(cache.ask(guess, key=choose.choice([None, "mine"])))
        return observed

    for seed in range(50):
        assert seen([2, 3, 2], seed) == seen([3, 2, 2], seed)


def test_what_is_reused():
    def cached(second, share_all=False, first_scope=(), **scope):
        cache = Cache(share_all)
        cache.ask([1, 2, 3, 4], **dict(first_scope))
        return cache.ask(second, **scope)[1]

    assert cached([1, 2, 3, 4, 9, 9, 5]) == 6
    assert cached([1, 2, 3, 4, 9, 5, 5]) == 4
    assert cached([1, 2, 3, 5]) == 0
    assert cached([1, 2, 3, 5], share_all=True) == 3
    for name in ("key", "salt"):
        assert cached([1, 2, 3, 5], first_scope={name: "a"}, **{name: "a"}) == 3
        assert cached([1, 2, 3, 5], first_scope={name: "a"}, **{name: "b"}) == 0
    assert cached([1, 2, 3, 4, 5], share_all=True, first_scope={"salt": "a"}) == 0
