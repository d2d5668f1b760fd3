"""Several devices, several processes on loopback, and other platforms."""

import os
import socket
import subprocess
import sys

import pytest

import dynamo_xla
from tests.helpers import ROOT, run_python


@pytest.mark.slow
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


@pytest.mark.slow
def test_ddp_and_collectives_through_torch_and_in_xla():
    for errors, status in run_ranks([0, 1], "agree"):
        assert status == 0, errors


@pytest.mark.slow
def test_a_rank_that_never_joins_fails_the_other():
    ((errors, status),) = run_ranks([0], "die", "2")
    assert status != 0 and "waited 2 s for the other ranks" in errors


@pytest.mark.slow
def test_a_rank_that_dies_fails_the_other():
    (errors, status), _ = run_ranks([0, 1], "die", "15")
    assert status != 0 and "another rank has died" in errors


def test_init_distributed_needs_torchrun():
    with pytest.raises(RuntimeError, match="torchrun"):
        dynamo_xla.init_distributed()
