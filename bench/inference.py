"""Inference beside eager, Inductor, ONNX Runtime, OpenVINO and torch-xla2."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import timing
from bench.peers import APART, CONTENDERS, prepared
from bench.processes import isolated
from bench.workloads import INFERENCE
from dynamo_xla import metrics


def run() -> dict[str, Any]:
    return {
        name: isolated(measure, name)
        | {"apart": {peer: isolated(measure_apart, name, peer) for peer in APART}}
        for name in INFERENCE
    }


@torch.no_grad()
def measure_apart(name: str, peer: str) -> dict[str, Any]:
    contenders = {"eager": CONTENDERS["eager"], peer: APART[peer]}
    calls, failures = prepared(contenders, *INFERENCE[name]())
    return {"times": {} if failures else timing.interleaved(calls, 5), "failures": failures}


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    model, inputs = INFERENCE[name]()
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(*inputs)
    calls, failures = prepared(CONTENDERS, model, inputs)
    assert metrics.snapshot().executions == 2 and not metrics.snapshot().fallbacks
    probes = _limit_probes()
    metrics.reset()
    times = timing.interleaved(calls | {name: call for name, (call, _) in probes.items()}, 12)
    assert metrics.snapshot().bytes_copied == metrics.snapshot().compiles == 0
    rates = {name: amount / times.pop(name)["median"] for name, (_, amount) in probes.items()}
    embedded = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    multiplied = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Linear)}
    only_looked_up = sum(w.nbytes for w in embedded if id(w) not in multiplied)
    streamed = sum(p.nbytes for p in model.parameters()) - only_looked_up
    floors = {
        "matmul": counter.get_total_flops() / rates["matmul"],
        "memory": streamed / rates["memory"],
    }
    return {"times": times, "failures": failures, "floors": floors, "rates": rates}


def _limit_probes() -> dict[str, tuple[timing.Call, float]]:
    """The machine's limits: a large product's FLOPs, and the bytes of one pass over memory."""
    square, long = torch.randn(1536, 1536), torch.ones(1 << 26)
    return {"matmul": (lambda: square @ square, 2 * 1536**3), "memory": (long.sum, long.nbytes)}
