"""Whole training steps, beside eager and Inductor with torch's fused optimizers."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dynamo_xla
from bench import timing, workloads
from bench.processes import isolated, memory_mb
from dynamo_xla.models.builtin import SmallGpt

Task = tuple[nn.Module, Tensor, Tensor, Callable[..., torch.optim.Optimizer]]
_ADAMW = functools.partial(torch.optim.AdamW, lr=1e-4)


def mlp() -> Task:
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), torch.randn(128, 784), torch.randint(10, (128,)), _ADAMW


def small_gpt() -> Task:
    return SmallGpt(), torch.randint(512, (8, 64)), torch.randint(512, (8, 64)), _ADAMW


def minilm() -> Task:
    model = workloads.pretrained("AutoModelForSequenceClassification", workloads.MINILM)
    return workloads.FirstOutput(model), workloads.tokens(8, 64), torch.randint(2, (8,)), _ADAMW


def resnet() -> Task:
    model = workloads.pretrained("AutoModelForImageClassification", workloads.RESNET)
    sgd = functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    return workloads.FirstOutput(model), torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)), sgd


TASKS = {"MLP 128": mlp, "small GPT 8x64": small_gpt, "MiniLM 8x64": minilm, "ResNet-50 8": resnet}


def loss_of(model: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def make_step(task: Task, contender: str) -> timing.Call:
    model, x, y, make_optimizer = task
    optimizer = make_optimizer(model.train().parameters(), fused=True)
    forward = torch.compile(loss_of) if contender == "inductor" else loss_of

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = forward(model, x, y)
        loss.backward()
        optimizer.step()
        return loss

    return functools.partial(
        dynamo_xla.compile(step, full_graph=True) if contender == "xla" else step, x, y
    )


def run() -> dict[str, Any]:
    results = {name: isolated(measure, name) for name in TASKS}
    results["MLP 128"]["over 1000 steps"] = isolated(memory, "MLP 128", "xla", 1000)
    for name in ("MiniLM 8x64", "ResNet-50 8"):
        results[name]["memory"] = {c: isolated(memory, name, c, 4) for c in ("eager", "xla")}
    return results


def measure(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    task = TASKS[name]()
    steps = {
        c: make_step((copy.deepcopy(task[0]), *task[1:]), c) for c in ("eager", "inductor", "xla")
    }
    losses = {c: [step().detach() for _ in range(2)] for c, step in steps.items()}
    drops = any(isinstance(m, nn.Dropout) and m.p for m in task[0].modules())
    for contender in steps:  # each draws its own dropout masks
        timing.require_same(contender, losses[contender], losses["eager"], 0.1 if drops else 1e-2)
    return {"times": timing.interleaved(steps, 8), "rows": len(task[1])}


def memory(name: str, contender: str, steps: int) -> dict[str, float]:
    """`before` is the process with JAX loaded and started, but with no model."""
    import transformers.modeling_utils  # noqa: F401

    if contender == "xla":
        dynamo_xla.compile(lambda x: x + 1)(torch.ones(1))
    before = memory_mb()["resident"]
    step = make_step(TASKS[name](), contender)
    for _ in range(max(steps // 20, 2)):
        step()
    early = memory_mb()["resident"]
    for _ in range(steps):
        step()
    return {"before": before, "early": early, **memory_mb()}
