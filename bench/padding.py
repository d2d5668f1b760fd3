"""Inputs of changing size under the one line, and the wait for a first answer."""

import copy
import functools
import random
import tempfile
import time
from typing import Any

import torch
from torch import nn

import dynamo_xla
from bench import timing, workloads
from bench.processes import isolated

_WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box".split()  # noqa: SIM905


def run(only: str = "") -> dict[str, Any]:
    cases = {
        "sentences": lambda: _with_empty_caches(sentences),
        "trainer": lambda: isolated(trainer),
        "growing cache": lambda: _with_empty_caches(growing_cache),
        "first answer": _first_answers,
        "first step": lambda: {n: _with_empty_caches(first_step, n) for n in (12, 120)},
    }
    return {name: measure() for name, measure in cases.items() if only in name}


def _caches(folder: str) -> dict[str, str]:
    return {
        "DYNAMO_XLA_CACHE_DIR": f"{folder}/xla",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
    }


def _with_empty_caches(function: Any, *args: Any) -> Any:
    with tempfile.TemporaryDirectory() as empty:
        return isolated(function, *args, **_caches(empty))


def _texts(count: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(3, 64))) for _ in range(count)]


@torch.no_grad()
def sentences() -> dict[str, Any]:
    """MiniLM over 200 sentences, one at a time."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workloads.MINILM)
    batches = [tokenizer(text, return_tensors="pt") for text in _texts(200)]
    eager = workloads.pretrained("AutoModel", workloads.MINILM)
    models = {
        "eager": eager,
        "xla": torch.compile(eager, backend="xla"),
        "inductor": torch.compile(eager, dynamic=True),
    }

    def encode(model: Any) -> list[Any]:
        return [model(**batch).last_hidden_state for batch in batches]

    calls: dict[str, timing.Call] = {c: functools.partial(encode, m) for c, m in models.items()}
    first = {contender: timing.seconds(call) for contender, call in calls.items()}
    compiles = dynamo_xla.metrics.snapshot().compiles
    timing.require_same("xla", calls["xla"](), calls["eager"]())
    return {
        "lengths": len({batch["input_ids"].shape[1] for batch in batches}),
        "compiles": compiles,
        "first": first,
        "times": timing.interleaved(calls, 5),
    }


def trainer() -> dict[str, Any]:
    """MiniLM as a classifier: epochs of 16 batches of 8 sentences, each padded to its longest."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(workloads.MINILM)
    data = [{**tokenizer(text), "labels": len(text) % 2} for text in _texts(128)]
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    classifier = transformers.AutoModelForSequenceClassification
    eager = classifier.from_pretrained(workloads.MINILM, **still)
    ours = copy.deepcopy(eager)
    ours.compile(backend="xla")
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, **quiet)
        collate = transformers.DataCollatorWithPadding(tokenizer)
        epochs: dict[str, timing.Call] = {
            contender: transformers.Trainer(model, arguments, collate, data).train
            for contender, model in (("eager", eager), ("xla", ours))
        }
        losses = {contender: epoch().training_loss for contender, epoch in epochs.items()}
        times = timing.interleaved(epochs, 3)
    return {"losses": losses, "compiles": dynamo_xla.metrics.snapshot().compiles, "times": times}


def _smollm() -> tuple[Any, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workloads.SMOLLM)
    prompt = tokenizer("The history of the compiler begins with", return_tensors="pt")
    return workloads.pretrained("AutoModelForCausalLM", workloads.SMOLLM), prompt


def growing_cache() -> dict[str, Any]:
    """SmolLM2-135M's `generate` through a compiled `forward`: 40 tokens."""
    eager, prompt = _smollm()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="xla")
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False}
    calls: dict[str, timing.Call] = {
        contender: functools.partial(model.generate, **prompt, **settings)
        for contender, model in (("eager", eager), ("xla", ours))
    }
    assert torch.equal(calls["xla"](), calls["eager"]()), "xla generates other tokens"
    compiles = dynamo_xla.metrics.snapshot().compiles
    return {"compiles": compiles, "times": timing.interleaved(calls, 3)}


def _first_answers() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as empty:
        return {state: isolated(first_answer, **_caches(empty)) for state in ("cold", "warm")}


def first_answer() -> float:
    """From a loaded SmolLM2-135M to its first 16 tokens."""
    model, prompt = _smollm()
    started = time.perf_counter()
    dynamo_xla.compile_generation(model).generate(**prompt, max_new_tokens=16, do_sample=False)
    return time.perf_counter() - started


def first_step(layers: int) -> float:
    """The first call of a whole AdamW step over equal layers, in a process that has compiled."""
    dynamo_xla.compile(lambda x: x + 1)(torch.ones(1))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    @dynamo_xla.compile(full_graph=True)
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return timing.seconds(lambda: step(torch.randn(8, 64)))
