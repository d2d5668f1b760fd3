"""Load on `dynamo-xla serve` over loopback: MiniLM embeddings of sentences of mixed length."""

import asyncio
import base64
import contextlib
import itertools
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import numpy as np

from bench import timing, workloads
from bench.processes import isolated

_WORDS = "the a model compiler runs quickly because every graph becomes one program".split()  # noqa: SIM905
_CLIENTS = (1, 8, 64)
_SECONDS = 1.5
_ROUNDS = 3
_SOAK_PARTS, _PART_REQUESTS, _PART_SECONDS = 4, 5_000, 90


def sentences() -> list[str]:
    choose = random.Random(0)
    return [
        " ".join(choose.choices(_WORDS, k=min(60, int(choose.lognormvariate(2.5, 0.6)) + 1)))
        for _ in range(256)
    ]


def reference() -> list[list[float]]:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(workloads.MINILM).encode(sentences()).tolist()


@contextlib.contextmanager
def _server(backend: str, max_batch: int) -> Iterator[str]:
    flags = [
        "--port=0",
        f"--backend={backend}",
        f"--max-batch={max_batch}",
        "--lengths=8,16,24,32,64",
    ]
    command = [sys.executable, "-m", "dynamo_xla", "serve", workloads.MINILM, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = "".join(
                itertools.takewhile(lambda line: "Ready" not in line, process.stderr or ())
            )
            if process.poll() is not None:
                raise RuntimeError(log)
            yield re.findall(r"http://127\.0\.0\.1:\d+", log)[0]
        finally:
            process.terminate()


async def _load(
    url: str, clients: int, seconds: float, expected: np.ndarray
) -> tuple[list[float], float]:
    """Latencies in ms, and the seconds taken. Raises if any answer is missing or wrong."""
    texts, latencies, numbers = sentences(), list[float](), iter(range(_PART_REQUESTS))
    started = time.perf_counter()

    async def client(http: aiohttp.ClientSession) -> None:
        for number in numbers:
            index, sent = number % len(texts), time.perf_counter()
            async with http.post(
                f"{url}/v1/embeddings", json={"input": texts[index], "encoding_format": "base64"}
            ) as response:
                answer = await response.json()
            latencies.append((time.perf_counter() - sent) * 1e3)
            vector = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
            assert np.abs(vector - expected[index]).max() < 1e-4, (
                f"wrong answer to request {number}"
            )
            if time.perf_counter() - started > seconds:
                return

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return latencies, time.perf_counter() - started


async def _gauges(url: str) -> dict[str, float]:
    async with aiohttp.ClientSession() as http, http.get(f"{url}/metrics") as response:
        values = dict(line.rsplit(" ", 1) for line in (await response.text()).splitlines())
    loaded = float(values["dynamo_xla_compiles_total"]) + float(
        values["dynamo_xla_disk_hits_total"]
    )
    return {
        "executables": loaded,
        "resident": float(values["process_resident_memory_bytes"]) / 2**20,
    }


def _soak(url: str, expected: np.ndarray) -> dict[str, Any]:
    answered, gauges = 0, [asyncio.run(_gauges(url))]
    for _ in range(_SOAK_PARTS):
        answered += len(asyncio.run(_load(url, 64, _PART_SECONDS, expected))[0])
        gauges.append(asyncio.run(_gauges(url)))
    return {"requests": answered, "gauges": gauges}


def run() -> dict[str, Any]:
    expected = np.array(isolated(reference))
    with contextlib.ExitStack() as servers:
        urls = {
            f"{backend}, {label}": servers.enter_context(_server(backend, max_batch))
            for backend in ("eager", "inductor", "xla")
            for label, max_batch in (("unbatched", 1), ("batched", 16))
        }
        runs: dict[Any, list[tuple[list[float], float]]] = {}
        for _, clients, name in itertools.product(range(_ROUNDS), _CLIENTS, urls):
            runs.setdefault((name, clients), []).append(
                asyncio.run(_load(urls[name], clients, _SECONDS, expected))
            )
        soak = _soak(urls["xla, batched"], expected)
    load: dict[str, Any] = {name: {} for name in urls}
    for (name, clients), each in runs.items():
        latencies = [latency for part, _ in each for latency in part]
        load[name][str(clients)] = {
            "per second": len(latencies) / sum(seconds for _, seconds in each),
            "median": timing.percentile(latencies, 50),
            "p99": timing.percentile(latencies, 99),
        }
    return {"load": load, "soak": soak}
