"""Inference and a whole training step of each architecture, beside eager and Inductor."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import dynamo_xla
from bench import timing
from bench.processes import isolated, memory_mb, processor
from bench.zoo_models import HALVES, Inputs, make

CONTENDERS = "eager", "inductor", "xla"
#: Relative to the largest element. In bfloat16 a router may pick another expert.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.5}


def run(only: str = "") -> dict[str, Any]:
    return {
        name: {
            "half": half,
            "processor": processor(),
            "inference": isolated(inference, name),
            "training": isolated(training, name),
            "peak MB": {each: isolated(peak_memory, name, each) for each in ("eager", "xla")},
        }
        for half, names in HALVES.items()
        for name in names
        if only in name or only == half
    }


def _measured(calls: dict[str, timing.Call]) -> dict[str, Any]:
    dynamo_xla.metrics.reset()
    calls["xla"]()
    counts = dynamo_xla.metrics.snapshot()
    timing.interleaved(calls, 2)  # the contenders share a heap, which grows in their first turns
    times = timing.interleaved(calls, 5)
    return {"times": times, "executions": counts.executions, "fallbacks": list(counts.fallbacks)}


@torch.no_grad()
def inference(
    name: str, dtype: str = "float32", contenders: Sequence[str] = CONTENDERS
) -> dict[str, Any]:
    (model, inputs), real = make(name), getattr(torch, dtype)
    inputs = tree_map_only(Tensor, lambda x: x.to(real) if x.is_floating_point() else x, inputs)
    model.to(real)
    calls: dict[str, timing.Call] = {
        each: functools.partial(
            model if each == "eager" else torch.compile(model, backend=each), **inputs
        )
        for each in contenders
    }
    for contender, call in calls.items():
        timing.require_same(contender, call(), model(**inputs), _TOLERANCES[dtype])
    return _measured(calls)


def make_step(model: nn.Module, inputs: Inputs, contender: str) -> timing.Call:
    """Eager and Inductor get torch's fused optimizer, and Inductor the model with its loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def loss_of(inputs: Inputs) -> Tensor:
        return (model(**inputs) - 1).square().mean()

    forward = torch.compile(loss_of) if contender == "inductor" else loss_of

    def step(inputs: Inputs) -> Tensor:
        optimizer.zero_grad()
        loss = forward(inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return functools.partial(dynamo_xla.compile(step) if contender == "xla" else step, inputs)


def training(name: str, contenders: Sequence[str] = CONTENDERS) -> dict[str, Any]:
    model, inputs = make(name)
    steps = {each: make_step(copy.deepcopy(model), inputs, each) for each in contenders}
    before = torch.get_rng_state()
    expected = [steps["eager"]() for _ in range(2)]
    drops = not torch.equal(before, torch.get_rng_state())  # then each draws masks of its own
    for contender in steps.keys() - {"eager"}:
        losses = [steps[contender]() for _ in range(2)]
        timing.require_same(contender, losses, expected, 0.5 if drops else 1e-2)
    return _measured(steps)


def peak_memory(name: str, contender: str) -> float:
    """Of three steps, beyond a process that has the libraries loaded. Tracing is included."""
    make(name)
    dynamo_xla.compile(lambda x: x + 1)(torch.ones(1))
    before = memory_mb()["resident"]
    step = make_step(*make(name), contender)
    for _ in range(3):
        step()
    return memory_mb()["peak"] - before
