"""The first call and the memory of a fresh process, with empty caches and with warm ones."""

import tempfile
from typing import Any

import torch

from bench import timing
from bench.peers import CONTENDERS
from bench.processes import isolated, memory_mb
from bench.workloads import CORE, INFERENCE


def run() -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in CORE:
        with tempfile.TemporaryDirectory() as empty:
            caches = {
                "DYNAMO_XLA_CACHE_DIR": f"{empty}/xla",
                "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor",
            }
            results[name] = {"eager": isolated(measure, name, "eager")}
            for state in ("cold", "warm"):
                for contender in ("inductor", "xla"):
                    results[name][f"{contender} {state}"] = isolated(
                        measure, name, contender, **caches
                    )
    return results


@torch.no_grad()
def measure(name: str, contender: str) -> dict[str, float]:
    """The time includes importing the compiler."""
    model, inputs = INFERENCE[name]()
    calls: list[timing.Call] = []
    first = timing.seconds(lambda: calls.append(CONTENDERS[contender](model, inputs)) or calls[0]())
    for _ in range(3):
        calls[0]()
    result = {
        "seconds": first,
        "weights": sum(p.nbytes for p in model.parameters()) / 2**20,
        **memory_mb(),
    }
    if contender == "xla":
        from dynamo_xla import metrics

        result["compiles"] = metrics.snapshot().compiles
    return result
