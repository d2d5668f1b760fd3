"""SmolLM2-135M-Instruct through the openai client, beside llama.cpp and `transformers serve`.

It needs a `llama-server` on the PATH that was built for this processor, with `GGML_NATIVE=ON`.
conda-forge's has no AVX instructions, so it is no fair peer.
"""

import contextlib
import itertools
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil

from bench import gguf_file
from bench.processes import isolated
from bench.workloads import SMOLLM

_STREAMS, _NEW_TOKENS, _ROUNDS = (1, 8), 64, 3
_OURS = {"float32": [], "bfloat16": ["--dtype=bfloat16"], "int8": ["--quantize=int8"]}
_SUBJECTS = "river", "clock", "fox", "bridge", "storm", "garden", "ship", "library"


class Running(NamedTuple):
    client: openai.OpenAI
    seconds_to_ready: float
    process: psutil.Process
    log: Path


@contextlib.contextmanager
def _server(command: Sequence[str], health: str, folder: Path) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, url, started = folder / f"{port}.log", f"http://127.0.0.1:{port}", time.perf_counter()
    environment = os.environ | {"DYNAMO_XLA_CACHE_DIR": str(folder / "cache")}
    line = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as file,
        subprocess.Popen(line, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            while not _answers(url + health):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text()[-3000:])
                time.sleep(0.2)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
            yield Running(client, time.perf_counter() - started, psutil.Process(process.pid), log)
        finally:
            process.kill()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url).close()
    except OSError:
        return False
    return True


def _messages(number: int) -> Any:
    subject = _SUBJECTS[number % len(_SUBJECTS)]
    return [{"role": "user", "content": f"{number}. Write a long story about a {subject}."}]


def _ask(client: openai.OpenAI, number: int, tokens: int = _NEW_TOKENS) -> Any:
    return client.chat.completions.create(
        model=SMOLLM, messages=_messages(number), max_tokens=tokens, temperature=0
    )


def eager_text(number: int) -> str:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    given = tokenizer.apply_chat_template(
        _messages(number), add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**given, max_new_tokens=_NEW_TOKENS, do_sample=False)
    return tokenizer.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def _rate(server: Running, numbers: Sequence[int], texts: dict[int, str]) -> float:
    """Tokens per second for all streams together, reading the prompts included."""
    server.process.resume()  # an idle peer may spin
    started = time.perf_counter()
    with ThreadPoolExecutor(len(numbers)) as pool:
        answers = list(pool.map(lambda number: _ask(server.client, number), numbers))
    seconds = time.perf_counter() - started
    server.process.suspend()
    texts.update(zip(numbers, (x.choices[0].message.content for x in answers), strict=True))
    return sum(answer.usage.completion_tokens for answer in answers) / seconds


def run() -> dict[str, Any]:
    ours = [sys.executable, "-m", "dynamo_xla", "serve", SMOLLM]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder, threads = Path(scratch), str(len(os.sched_getaffinity(0)))
        isolated(gguf_file.write, SMOLLM, str(weights := folder / "model.gguf"))
        llama = ["llama-server", "-m", str(weights), "-t", threads, "-np", "8", "-c", "16384"]
        theirs = [str(Path(sys.executable).with_name("transformers")), "serve", SMOLLM]
        theirs += ["--continuous-batching", "--dtype=float32", "--cb-num-blocks=64"]
        commands = {"llama.cpp": (llama, "/health"), "transformers serve": (theirs, "/health")}
        commands |= {name: ([*ours, *flags], "/v2/health/ready") for name, flags in _OURS.items()}
        servers = {}
        for name, command in commands.items():
            if name == "float32":
                with _server(*command, folder) as cold:
                    starts = {"cold": cold.seconds_to_ready}
            servers[name] = stack.enter_context(_server(*command, folder))
            _ask(servers[name].client, 1000, 4)
            servers[name].process.suspend()
        rates: dict[str, Any] = {name: {str(n): [] for n in _STREAMS} for name in servers}
        texts: dict[str, dict[int, str]] = {name: {} for name in servers}
        for turn, (_, streams) in enumerate(itertools.product(range(_ROUNDS), _STREAMS)):
            for name, server in servers.items():
                numbers = range(9 * turn, 9 * turn + streams)
                rates[name][str(streams)].append(_rate(server, numbers, texts[name]))
        logs = {name: servers[name].log.read_text() for name in _OURS}
        memory = {name: x.process.memory_info().rss / 2**20 for name, x in servers.items()}
    assert texts["float32"][12] == isolated(eager_text, 12), "the server's text is not eager's"
    return {
        "per second": {
            name: {streams: statistics.median(each) for streams, each in by_streams.items()}
            for name, by_streams in rates.items()
        },
        "ready": starts | {"warm": servers["float32"].seconds_to_ready},
        "weights MB": {n: int(re.findall(r"weights take (\d+)", x)[0]) for n, x in logs.items()},
        "resident MB": memory,
    }
