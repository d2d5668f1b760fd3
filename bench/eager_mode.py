"""Op-by-op mode: batch norm as one executable, and a small decoder's training."""

import copy
from typing import Any

import torch
from torch import nn

import dynamo_xla
from bench import timing, training
from bench.processes import isolated


def run() -> dict[str, Any]:
    return {"batch norm": isolated(batch_norm), "decoder": isolated(decoder)}


def _in_eager_mode(call: timing.Call) -> timing.Call:
    def wrapped() -> Any:
        with dynamo_xla.eager_mode():
            return call()

    return wrapped


@torch.no_grad()
def batch_norm() -> dict[str, Any]:
    norm, x = nn.BatchNorm2d(16), torch.randn(16, 16, 1024, 1024)
    decomposition = torch._decomp.decomposition_table[torch.ops.aten.native_batch_norm.default]
    arguments = norm.weight, norm.bias, norm.running_mean, norm.running_var, True, 0.1, 1e-5
    calls = {
        "native": lambda: norm(x),
        "one executable": _in_eager_mode(lambda: norm(x)),
        "decomposed": _in_eager_mode(lambda: decomposition(x, *arguments)[0]),
    }
    expected = calls["native"]()[0].clone()
    for name, call in calls.items():
        timing.require_same(name, call()[0], expected)
    return {"times": timing.interleaved(calls, 4)}


def decoder() -> dict[str, Any]:
    model, *rest = training.small_gpt()
    native, op_by_op, compiled = (
        training.make_step((copy.deepcopy(model), *rest), c) for c in ("eager", "eager", "xla")
    )
    calls = {
        "native": native,
        "eager mode": _in_eager_mode(op_by_op),
        "compiled": compiled,
        "both": _in_eager_mode(compiled),
    }
    losses = {name: [call().detach() for _ in range(3)] for name, call in calls.items()}
    for name in ("eager mode", "compiled"):
        timing.require_same(name, losses[name], losses["native"])
    return {"times": timing.interleaved(calls, 20), "tokens": rest[0].numel()}
