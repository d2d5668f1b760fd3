"""Joining the processes of a torchrun job, so that collectives become part of the XLA program."""

import datetime
import os
import socket
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist

from dynamo_xla import devices
from dynamo_xla.compat import capturing
from dynamo_xla.compiling import xla_options
from dynamo_xla.lowering.ops import collectives

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def init_distributed(*, timeout: int = 120) -> None:
    """Join torchrun's processes, for torch.distributed and for XLA. Call it once on every rank.

    From then on, collectives of the default group run inside compiled graphs. If a rank does not
    join, dies, or misses a collective, the others fail within about `timeout` seconds.
    """
    if collectives.world is not None:
        return
    if missing := [name for name in _VARIABLES if name not in os.environ]:
        raise RuntimeError(f"{', '.join(missing)} not set. Start this program with torchrun.")
    rank, size, host = (
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        os.environ["MASTER_ADDR"],
    )
    on_gpu = torch.cuda.is_available()
    try:
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        address = f"{host}:{_agreed_port(host, rank)}"
    except RuntimeError as error:
        raise RuntimeError(
            f"Rank {rank} waited {timeout} s for the other ranks of {size}, and not all joined. "
            "Check that each was started and can reach MASTER_ADDR, or raise `timeout`."
        ) from error
    jax.distributed.initialize(
        address,
        size,
        rank,
        local_device_ids=int(os.environ.get("LOCAL_RANK", 0)) if on_gpu else None,
        cluster_detection_method="deactivate",
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
        coordinator_bind_address=address,
    )
    xla_options.set_collective_timeout(timeout)
    everyones = devices.named("cuda" if on_gpu else "cpu").in_jax.client.devices()
    by_rank = [next(d for d in everyones if d.process_index == each) for each in range(size)]
    group: Any = dist.group.WORLD
    collectives.world = collectives.World(
        jax.sharding.Mesh(np.array(by_rank), (collectives.AXIS,)), group.group_name
    )
    capturing.make_broadcast_traceable()


def _agreed_port(host: str, rank: int) -> int:
    port = torch.zeros(1, dtype=torch.int64, device="cpu")
    if rank == 0:
        with socket.create_server((host, 0)) as probe:
            port[0] = probe.getsockname()[1]
    dist.broadcast(port, 0)
    return int(port)
