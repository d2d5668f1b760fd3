"""Seeds for random ops. Each op takes one number from torch's generator, in program order.

So a draw does not depend on how the program is cut into graphs and segments, and activation
checkpointing, which restores the generator, recomputes the same dropout masks.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from dynamo_xla.compat import modes

#: What one draw takes from a CUDA generator: Philox counts in fours.
_PHILOX_STEP = 4


def draw(device: torch.device, count: int) -> list[int]:
    """Take `count` seeds from a device's default generator, as that many single draws would."""
    if device.type != "cuda":
        with modes.no_dispatch_modes():
            return torch.empty(count, dtype=torch.int64, device="cpu").random_().tolist()
    generator = torch.cuda.default_generators[device.index]  # it lives on the host: no GPU work
    start, seed = generator.get_offset(), generator.initial_seed()
    generator.set_offset(start + count * _PHILOX_STEP)
    offsets = range(start, generator.get_offset(), _PHILOX_STEP)
    states = (np.random.SeedSequence([seed, offset]).generate_state(2) for offset in offsets)
    return [int(state.view(np.int64)[0]) for state in states]


class Seeds:
    """The seeds of one call of a graph. A recomputed op gets the seed of its original."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        """`devices` has an entry for each random op of the graph, in program order."""
        self._devices = devices
        self._drawn: list[int] = []

    def of(self, sites: Sequence[int]) -> np.ndarray:
        """Return the seeds of these ops, drawing up to the last of them."""
        for device, run in itertools.groupby(self._devices[len(self._drawn) : max(sites) + 1]):
            self._drawn += draw(device, len([*run]))
        return np.array([self._drawn[site] for site in sites], np.int64)
