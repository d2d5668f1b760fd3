"""Interleaved timing, and the statistics that every table shows."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Call = Callable[[], Any]
#: Thread pools spin for some milliseconds after a call. The next contender waits that out.
_SETTLE_SECONDS = 0.03


def interleaved(
    calls: Mapping[str, Call], rounds: int = 10, turn_seconds: float = 0.15
) -> dict[str, dict[str, float]]:
    """Contenders take turns, so that a noisy neighbour slows all alike. Times are in ms."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS)
            turn_ends = time.perf_counter() + turn_seconds
            while (started := time.perf_counter()) < turn_ends:
                call()
                samples[name].append((time.perf_counter() - started) * 1e3)
    return {name: summary(times) for name, times in samples.items()}


def summary(times: list[float]) -> dict[str, float]:
    mean, deviation = statistics.fmean(times), statistics.pstdev(times)
    return {
        "mean": mean,
        "median": statistics.median(times),
        "p90": percentile(times, 90),
        "stdev": deviation,
        "cv": deviation / mean,
    }


def percentile(values: list[float], rank: int) -> float:
    return sorted(values)[min(len(values) - 1, len(values) * rank // 100)]


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def require_same(name: str, actual: Any, expected: Any, tolerance: float = 1e-3) -> None:
    """A fast wrong answer is no result. The tolerance is relative to the largest element."""
    for ours, eager in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        limit = tolerance * float(eager.detach().abs().max())
        torch.testing.assert_close(
            torch.as_tensor(ours), eager, rtol=0, atol=limit, msg=lambda m: f"{name}: {m}"
        )
