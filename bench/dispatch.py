"""What one call costs when the work is nothing, and what the checks on data cost."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import dynamo_xla
from bench import timing
from bench.processes import isolated
from bench.workloads import INFERENCE


class ManyWeights(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(16) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + weight
        return x


def run() -> dict[str, Any]:
    # libgomp reads this when torch loads it.
    return isolated(measure) | {"short spin": isolated(thread_pools, GOMP_SPINCOUNT="3000")}


@torch.no_grad()
def measure() -> dict[str, Any]:
    x, results = torch.randn(16), {}
    for name, function in {"tiny": lambda x: x * 2 + 1, "300 weights": ManyWeights(300)}.items():
        compiled = {
            backend: torch.compile(function, backend=backend) for backend in ("inductor", "xla")
        }
        for backend, each in compiled.items():
            timing.require_same(backend, each(x), function(x))
        results[name] = timing.interleaved({b: lambda f=f: f(x) for b, f in compiled.items()})
        dynamo_xla.metrics.reset()
        for _ in range(2000):
            compiled["xla"](x)
        results[name]["in the executor"] = (
            dynamo_xla.metrics.snapshot().execute_seconds / 2000 * 1e3
        )
    return results | {"checks": _cost_of_checks(), "pools": thread_pools()}


def _cost_of_checks() -> dict[str, Any]:
    """On the workload where they weigh most: three lookups for little arithmetic."""
    model, inputs = INFERENCE["MiniLM 1x16"]()
    checked, unchecked = dynamo_xla.compile(model), dynamo_xla.compile(model)
    with mock.patch.dict("os.environ", DYNAMO_XLA_CACHE_SIZE_MB="0"):
        checked(*inputs)
        with mock.patch("dynamo_xla.lowering.context.check"):
            unchecked(*inputs)
    return timing.interleaved(
        {"checked": lambda: checked(*inputs), "unchecked": lambda: unchecked(*inputs)}, 30
    )


def thread_pools() -> dict[str, Any]:
    """Products that alternate between XLA's threads and torch's, and each half on its own."""
    x = torch.randn(512, 512) / 512**0.5
    in_xla = torch.compile(lambda a: (a @ x).tanh(), backend="xla")

    def in_torch(a: Tensor) -> Tensor:
        return (a @ x).tanh()

    def chain(*stages: Any) -> timing.Call:
        return lambda: functools.reduce(lambda a, stage: stage(a), stages * 8, x)

    in_xla(x)
    return timing.interleaved(
        {"xla": chain(in_xla), "torch": chain(in_torch), "alternating": chain(in_xla, in_torch)}
    )
