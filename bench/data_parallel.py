"""A data-parallel step on one and on two processes of one thread each, beside eager DDP."""

import copy
import json
import socket
import subprocess
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import dynamo_xla
from bench import timing, training
from bench.processes import ROOT


def run() -> dict[str, Any]:
    results = {}
    for processes in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={processes}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        done = subprocess.run(
            [sys.executable, *launch, "-m", __name__],
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            check=True,
        )
        results[str(processes)] = {"times": json.loads(done.stdout.splitlines()[-1])}
    return results


def _rank() -> None:
    torch.set_num_threads(1)
    dynamo_xla.init_distributed()
    torch.manual_seed(0)
    model, x, y, make_optimizer = training.small_gpt()
    x = x.roll(dist.get_rank(), 1)
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    optimizer = make_optimizer(model.parameters())

    @dynamo_xla.compile(full_graph=True)
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = training.loss_of(model, x, y)
        loss.backward()
        grads = [p.grad for p in model.parameters()]
        flat = torch.cat([grad.flatten() for grad in grads]) / dist.get_world_size()
        dist.all_reduce(flat)
        for grad, mean in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
            grad.copy_(mean.view_as(grad))
        optimizer.step()
        return loss

    calls = {
        "eager DDP": training.make_step((wrapped, x, y, make_optimizer), "eager"),
        "xla": lambda: step(x, y),
    }
    timing.require_same("xla", *([call().detach() for _ in range(3)] for call in calls.values()))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(10):  # counted turns, because every rank must make the same calls
        for name, call in calls.items():
            time.sleep(0.03)
            samples[name] += [timing.seconds(call) * 1e3 for _ in range(3)]
    if dist.get_rank() == 0:
        print(json.dumps({name: timing.summary(times) for name, times in samples.items()}))


if __name__ == "__main__":
    _rank()
