"""The server beside llama.cpp, on the same GGUF files and through the openai client.

It needs `llama-server`, `llama-quantize` and `llama-perplexity` on the PATH, built for this
processor with `GGML_NATIVE=ON`.
"""

import contextlib
import functools
import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import torch
import transformers

from bench import gguf_file
from bench.processes import ROOT, isolated
from bench.servers import OURS, Running, server
from bench.workloads import SMOLLM

#: For each model: the tokens of an answer, and the rounds.
_MODELS = {"SmolLM2-135M": (64, 5), gguf_file.RANDOM_LLAMA: (24, 3)}
_SUBJECTS = "river", "clock", "fox", "bridge", "storm", "garden", "ship", "library"
_TEXT, _PROMPT_CHARACTERS, _QUOTED_CHARACTERS = ROOT / "LICENSE", 4900, 700
_SLOTS, _CONTEXT, _PERPLEXITY_WINDOW, _OPENING_WORDS = 8, 2048, 512, 8
_THREADS = str(len(os.sched_getaffinity(0)))
#: By torch's name for a processor's vector instructions, llama.cpp's.
_VECTORS = {"AVX2": "AVX2", "AVX512": "AVX512", "DEFAULT": "NEON"}
#: Given a client and a number that no other request has, it returns the tokens that count.
Load = Callable[[openai.OpenAI, int], int]


def _ask(client: openai.OpenAI, text: str, tokens: int, **fields: Any) -> Any:
    messages: Any = [{"role": "user", "content": text}]
    fields = {"max_tokens": tokens, "temperature": 0, "extra_body": {"ignore_eos": True}} | fields
    return client.chat.completions.create(model="m", messages=messages, **fields)


def _story(client: openai.OpenAI, number: int, tokens: int, *, stream: bool = False) -> int:
    text = f"{number}. Write a long story about a {_SUBJECTS[number % len(_SUBJECTS)]}."
    if stream:
        *_, last = _ask(client, text, tokens, stream=True, stream_options={"include_usage": True})
        return last.usage.completion_tokens
    return _ask(client, text, tokens).usage.completion_tokens


def _stories(client: openai.OpenAI, number: int, tokens: int) -> int:
    with ThreadPoolExecutor(_SLOTS) as pool:
        return sum(pool.map(lambda n: _story(client, n, tokens), range(number, number + _SLOTS)))


def _long_prompt(client: openai.OpenAI, number: int) -> int:
    usage = _ask(client, f"{number}. {_words()[:_PROMPT_CHARACTERS]}", 1).usage
    return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


def _quotation(client: openai.OpenAI, number: int) -> int:
    """A passage, and then its first words again, so that the model need not obey a request."""
    passage = _words()[10 * number :][:_QUOTED_CHARACTERS]
    opening = " ".join(passage.split(" ")[:_OPENING_WORDS])
    answer: Any = client.completions.create(
        model="m", prompt=f"{passage}\n\n{opening}", max_tokens=100, temperature=0
    )
    return answer.usage.completion_tokens


def _sampled_story(client: openai.OpenAI, number: int) -> int:
    """Greedy text soon repeats itself, which would flatter speculation."""
    text = f"Write a long story about a {_SUBJECTS[number // _SLOTS % len(_SUBJECTS)]}."
    return _ask(client, text, 128, temperature=1, seed=number).usage.completion_tokens


def _words() -> str:
    return " ".join(_TEXT.read_text().split())


def _rates(
    servers: Mapping[str, Running], loads: Mapping[str, Load], rounds: int
) -> dict[str, Any]:
    """Median tokens per second. Servers take turns, and are stopped meanwhile, as one may spin."""
    rates: dict[str, Any] = {load: {name: [] for name in servers} for load in loads}
    for running in servers.values():
        _story(running.client, 9999, 4)
        running.process.suspend()
    for turn, (load, function) in enumerate([*loads.items()] * rounds):
        for name, running in servers.items():
            running.process.resume()
            started = time.perf_counter()
            rates[load][name].append(
                function(running.client, _SLOTS * turn) / (time.perf_counter() - started)
            )
            running.process.suspend()
    for running in servers.values():
        running.process.resume()
    return {load: {n: statistics.median(x) for n, x in own.items()} for load, own in rates.items()}


def _ours(file: Path, *flags: str) -> contextlib.AbstractContextManager[Running]:
    return server([*OURS, str(file), "--name=m", f"--context={_CONTEXT}", *flags], file.parent)


@contextlib.contextmanager
def _both(file: Path) -> Iterator[dict[str, Running]]:
    """Without speculation, which is not llama.cpp's default, and which random weights suit."""
    sizes = "-t", _THREADS, "-np", str(_SLOTS), "-c", str(_SLOTS * _CONTEXT)
    with (
        server(["llama-server", "-m", str(file), *sizes], file.parent) as theirs,
        _ours(file, "--no-speculation") as ours,
    ):
        yield {"llama.cpp": theirs, "ours": ours}


def _output(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def _quantized(wide: Path, kind: str) -> Path:
    _output("llama-quantize", wide, file := wide.with_name(f"{kind}.gguf"), kind)
    return file


def _their_perplexity(file: Path) -> float:
    """It also refuses a llama.cpp that lacks this processor's vector instructions."""
    text = _output(
        "llama-perplexity", "-m", file, "-f", _TEXT, "-c", _PERPLEXITY_WINDOW, "-t", _THREADS
    )
    if f" {(needed := _VECTORS[torch.backends.cpu.get_cpu_capability()])} = 1" not in text:
        raise RuntimeError(f"This llama.cpp has no {needed}. Build it with GGML_NATIVE=ON.")
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", text)[0])


def _our_perplexity(client: openai.OpenAI) -> float:
    """As llama.cpp has it: over the second half of each whole window."""
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(_TEXT.read_text())
    size = _PERPLEXITY_WINDOW
    windows = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
    answer: Any = client.completions.create(
        model="m", prompt=windows, echo=True, logprobs=0, max_tokens=0
    )
    logprobs = [
        x for choice in answer.choices for x in choice.logprobs.token_logprobs[size // 2 + 1 :]
    ]
    return math.exp(-statistics.mean(logprobs))


def _compared(file: Path, loads: Mapping[str, Load], rounds: int) -> dict[str, Any]:
    with _both(file) as servers:
        rates = _rates(servers, loads, rounds)
        memory = {name: x.process.memory_info().rss / 2**20 for name, x in servers.items()}
    return {"per second": rates, "resident MB": memory}


def _of_model(name: str, folder: Path) -> dict[str, Any]:
    (tokens, rounds), wide = _MODELS[name], folder / "F32.gguf"
    isolated(gguf_file.write, name if name == gguf_file.RANDOM_LLAMA else SMOLLM, str(wide))
    narrow = _quantized(wide, "Q4_0")
    streams: dict[str, Load] = {
        "one stream": functools.partial(_story, tokens=tokens),
        "eight streams": functools.partial(_stories, tokens=tokens),
    }
    others = {"one stream, as events": functools.partial(_story, tokens=tokens, stream=True)}
    results = (
        {}
        if name == gguf_file.RANDOM_LLAMA
        else _with_real_weights([narrow, _quantized(wide, "Q4_K_M")], rounds)
    )
    return results | {
        "Q4_0": _compared(narrow, streams | others | {"a long prompt": _long_prompt}, rounds),
        "float32": _compared(wide, streams, rounds),
    }


def _with_real_weights(files: Sequence[Path], rounds: int) -> dict[str, Any]:
    perplexity = {file.stem: {"llama.cpp": _their_perplexity(file)} for file in files}
    for file in files:
        with _ours(file) as running:
            perplexity[file.stem]["ours"] = _our_perplexity(running.client)
    return {"perplexity": perplexity, "speculation": _speculation(files[0], 2 * rounds)}


def _speculation(file: Path, rounds: int) -> dict[str, Any]:
    loads: dict[str, Load] = {"a quotation": _quotation, "a sampled story": _sampled_story}
    with _ours(file) as guessing, _ours(file, "--no-speculation") as plain:
        return _rates({"with": guessing, "without": plain}, loads, rounds)


def run(only: str = "") -> dict[str, Any]:
    results = {}
    for name in (name for name in _MODELS if only in name):
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = _of_model(name, Path(scratch))
    return results
