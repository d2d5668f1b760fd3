"""The first call and the memory of a fresh process, with empty caches and with warm ones."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from bench import first_answer, timing
from bench.peers import CONTENDERS
from bench.processes import isolated, memory_mb
from bench.servers import OURS, server
from bench.workloads import CORE, INFERENCE

GENERATION = "generation"


def _caches(folder: str) -> dict[str, str]:
    return {
        "DYNAMO_XLA_CACHE_DIR": f"{folder}/xla",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
    }


def _generation(folder: str) -> dict[str, Any]:
    """Seconds and our own account of them, with a run of eager before each state of the caches."""
    answers = set()

    def answered(contender: str) -> dict[str, Any]:
        command, started = (
            [sys.executable, "-m", first_answer.__name__, contender],
            time.perf_counter(),
        )
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | _caches(folder)
        ) as process:
            assert process.stdout is not None
            answers.add(process.stdout.readline())
            return {
                "seconds": time.perf_counter() - started,
                "waits": process.stdout.read().strip(),
            }

    def served() -> dict[str, Any]:
        with server([*OURS, first_answer.MODEL], Path(folder)) as running:
            waits = re.findall("Waited (.*)", running.log.read_text())[0]
            return {"seconds": running.seconds_to_ready, "waits": waits}

    answered("eager")  # so that all find the files in the page cache
    results = {
        state: {"eager": answered("eager"), "serve": served()}
        | {x: answered(x) for x in ("xla", "inductor")}
        for state in ("cold", "warm")
    }
    assert len(answers) == 1, "the contenders give other tokens"
    return results


def run(only: str = "") -> dict[str, Any]:
    results: dict[str, Any] = {}
    if only in GENERATION:
        with tempfile.TemporaryDirectory() as empty:
            results[GENERATION] = _generation(empty)
    for name in (name for name in CORE if only in name):
        with tempfile.TemporaryDirectory() as empty:
            caches = _caches(empty)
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
