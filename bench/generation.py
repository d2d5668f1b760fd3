"""SmolLM2-135M's `generate`: greedy, 64 new tokens."""

import functools
from typing import Any

import torch

import dynamo_xla
from bench import timing, workloads
from bench.processes import isolated


def run() -> dict[str, Any]:
    return isolated(measure)


def measure() -> dict[str, Any]:
    from transformers import AutoTokenizer, CompileConfig

    prompt = AutoTokenizer.from_pretrained(workloads.SMOLLM)(
        "The history of the compiler begins with", return_tensors="pt"
    )
    models = {
        c: workloads.pretrained("AutoModelForCausalLM", workloads.SMOLLM)
        for c in ("eager", "inductor", "xla")
    }
    dynamo_xla.compile_generation(models["xla"])
    # transformers' own route for Inductor: a static cache, and the decoding step compiled.
    config = models["inductor"].generation_config
    config.cache_implementation, config.max_cache_len = "static", 128
    config.compile_config = CompileConfig(mode="default")
    config.compile_config._compile_all_devices = True
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False}
    calls = {
        c: functools.partial(model.generate, **prompt, **settings) for c, model in models.items()
    }
    expected = calls["eager"]()
    for contender, call in calls.items():
        assert torch.equal(call(), expected), f"{contender} generates other tokens"
    return {"times": timing.interleaved(calls, 5)}
