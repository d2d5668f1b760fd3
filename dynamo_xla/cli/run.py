"""`dynamo-xla run`: checking a model against eager, and timing both."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from dynamo_xla import metrics, progress
from dynamo_xla.api import compile
from dynamo_xla.cli.common import load_module
from dynamo_xla.compat.pytree import tree_leaves
from dynamo_xla.diagnostics.accuracy import excess_error

_TIMING_SECONDS = 2
_MIN_ROUNDS = 5


def main(arguments: argparse.Namespace) -> int:
    model = load_module(arguments)
    compiled = compile(model.function, name=model.name, freeze=arguments.freeze)
    calls = {
        "eager": lambda: model.function(**model.inputs),
        "xla": lambda: compiled(**model.inputs),
    }
    with torch.no_grad():
        expected, started = calls["eager"](), time.perf_counter()
        with progress.stage(f"compiling {model.name}"):
            actual = calls["xla"]()
        seconds, counts = time.perf_counter() - started, metrics.snapshot()
        pairs = [
            pair
            for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True)
            if isinstance(pair[1], torch.Tensor) and pair[1].numel()
        ]
        print(f"Model:      {model.name}")
        print(
            f"First call: {seconds:.1f} s "
            f"({counts.compiles} compiled, {counts.disk_hits} from the disk cache)"
        )
        print(
            f"Ran as:     {counts.executions} XLA executions, {counts.fallbacks.total()} fallbacks"
        )
        if errors := [error for pair in pairs if (error := excess_error(*pair)) is not None]:
            print(
                f"Outputs:    DIFFER from eager by {max(errors):.3g}; "
                "`dynamo-xla explain --check` finds the op"
            )
            return 1
        gaps = [float((a - e).abs().nan_to_num(0).max()) for a, e in pairs if e.is_floating_point()]
        print(f"Outputs:    match eager (largest difference {max(gaps, default=0):.1e})")
        with progress.stage("timing"):
            eager, xla = _interleaved_medians(*calls.values())
    print(f"Eager:      {eager * 1e3:.3f} ms")
    print(f"XLA:        {xla * 1e3:.3f} ms ({eager / xla:.2f}x eager's speed)")
    return 0


def _interleaved_medians(*calls: Callable[[], Any]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(samples[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            # torch's threads spin for some milliseconds after a call, so each turn is long.
            turn_ends = time.perf_counter() + 0.1
            while (started := time.perf_counter()) < turn_ends:
                call()
                times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in samples]
