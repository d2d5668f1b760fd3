"""Memory and mappings while one training step meets thousands of shapes."""

from typing import Any

import torch
from torch import nn

import dynamo_xla
from bench.processes import isolated, memory_mb
from dynamo_xla.compiling import memory_cache

_SHAPES, _READINGS = 2000, 8


def run() -> dict[str, Any]:
    return {"readings": isolated(measure, DYNAMO_XLA_CACHE_SIZE_MB="0")}


def measure() -> list[dict[str, float]]:
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @dynamo_xla.compile(full_graph=True, buckets=False)
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    readings = []
    for count in range(1, _SHAPES + 1):
        step(torch.randn(count + 1, 8))
        if count % (_SHAPES // _READINGS) == 0:
            readings.append(
                {
                    "shapes": count,
                    "executables": memory_cache.count(),
                    "mappings": memory_cache.mappings_in_use(),
                    "resident MB": round(memory_mb()["resident"]),
                }
            )
    assert dynamo_xla.metrics.snapshot().compiles == _SHAPES
    return readings
