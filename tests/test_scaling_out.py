"""Several devices, several processes on loopback, and other platforms."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla import devices
from dynamo_xla.frontend import choosing
from dynamo_xla.graph import placement
from tests.helpers import ROOT, assert_close, on_xla, run_python, xla


def test_sharding_on_four_devices():
    run_python("import tests.programs.sharding")


def run_ranks(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.programs.ranks", *arguments]
    processes = [
        subprocess.Popen(
            command, cwd=ROOT, env=shared | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True
        )
        for rank in ranks
    ]
    try:
        return [(process.communicate(timeout=180)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_ddp_and_collectives_through_torch_and_in_xla():
    for errors, status in run_ranks([0, 1], "agree"):
        assert status == 0, errors


def test_a_rank_that_never_joins_fails_the_other():
    ((errors, status),) = run_ranks([0], "die", "2")
    assert status != 0 and "waited 2 s for the other ranks" in errors


def test_a_rank_that_dies_fails_the_other():
    (errors, status), _ = run_ranks([0, 1], "die", "15")
    assert status != 0 and "another rank has died" in errors


def test_init_distributed_needs_torchrun():
    with pytest.raises(RuntimeError, match="torchrun"):
        dynamo_xla.init_distributed()


def check_a_training_step(device):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.T), y)
        loss.backward()
        optimizer.step()
        return loss

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3)).to(device)
        return model, torch.optim.Adam(model.parameters())

    eager, ours, compiled = make(), make(), dynamo_xla.compile(step, full_graph=True)
    x, y = torch.randn(6, 8, device=device), torch.randint(3, (8,), device=device)
    with on_xla(executions=3):
        for _ in range(3):
            assert_close(compiled(*ours, x, y), step(*eager, x, y))
            ours[0][0].weight.data.mul_(0.5), eager[0][0].weight.data.mul_(0.5)
    assert_close(ours[0].state_dict(), eager[0].state_dict())


def test_the_dlpack_route_that_gpus_use_works_on_cpu_tensors(monkeypatch):
    through_dlpack = placement.OnDevice(devices.named("cpu"), holds_tensors=True)
    monkeypatch.setattr(choosing, "for_cpu_tensors", lambda options: through_dlpack)
    check_a_training_step("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestOnGpu:
    def test_a_training_step(self):
        check_a_training_step("cuda")

    def test_work_on_a_side_stream_is_waited_for(self):
        compiled, x = xla(lambda x: x.sum()), torch.zeros(1 << 24, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()), on_xla():
            torch.cuda.synchronize()
            for count in range(1, 4):
                torch.cuda._sleep(10**8)
                assert compiled(x.add_(1)) == count << 24

    def test_cpu_tensors_with_the_weights_kept_on_the_gpu(self):
        model, x = nn.Linear(64, 64), torch.randn(4, 64)
        with torch.no_grad(), on_xla():
            assert_close(xla(model, device="cuda")(x), model(x))
