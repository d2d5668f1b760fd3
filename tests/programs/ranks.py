"""Two ranks under torchrun's environment. Run by test_scaling_out.py."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dynamo_xla
from tests.helpers import assert_close, on_xla, xla

RANK = int(os.environ["RANK"])


class Network(nn.Sequential):
    """Dynamo skips torch's own `forward` when DDP calls it."""

    def forward(self, x):
        return self[2](self[1](self[0](x)))


torch.manual_seed(0)
MODEL = Network(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
torch.manual_seed(RANK + 1)
X, Y = torch.randn(8, 6), torch.randint(3, (8,))


def collectives(x):
    total, largest, sent = x * 2, x.sin(), x + 1
    gathered, share = x.new_empty(16, 6), x.new_empty(4, 6)
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.all_gather_into_tensor(gathered, x.cos())
    dist.reduce_scatter_tensor(share, x.exp())
    dist.broadcast(sent, 1)
    return total + 1, largest, gathered, share, sent


def step(model, optimizer, x, y, averages=False):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for p in model.parameters() if averages else ():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()
    optimizer.step()


def trained(wrap, run=step, **settings):
    model = copy.deepcopy(MODEL)
    wrapped, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(4):
        run(wrapped, optimizer, X, Y, **settings)
    return model.state_dict()


def through_torch():
    expected = collectives(X)
    assert_close(xla(collectives)(X), expected)
    counts = dynamo_xla.metrics.snapshot()
    assert counts.executions and counts.fallbacks["_c10d_functional.all_reduce.default"] == 2
    with dynamo_xla.eager_mode():
        actual = collectives(X)
    assert_close(actual, expected)
    for wrap in (
        lambda m: DistributedDataParallel(xla(m)),
        lambda m: xla(DistributedDataParallel(m)),
    ):
        with on_xla(executions=8):
            assert_close(trained(wrap), trained(DistributedDataParallel))


def in_xla():
    compiled = dynamo_xla.compile(collectives, full_graph=True)
    with on_xla(executions=1):
        assert_close(compiled(X), collectives(X))
    hlo = dynamo_xla.explain(compiled, X).graphs[0].hlo
    assert all(name in hlo for name in ("all-reduce", "all-gather", "reduce-scatter"))
    whole = dynamo_xla.compile(step, full_graph=True)
    with on_xla(executions=4, compiles=1):
        assert_close(trained(lambda m: m, whole, averages=True), trained(DistributedDataParallel))
    model = copy.deepcopy(MODEL)
    with pytest.raises(IndexError, match="Target 7"):  # on both ranks, although one has good labels
        whole(model, torch.optim.Adam(model.parameters()), X, Y.clamp(min=7 * RANK), averages=True)
    assert_close(model.state_dict(), MODEL.state_dict())


def one_rank_dies():
    compiled = dynamo_xla.compile(collectives, full_graph=True)
    compiled(X)
    if RANK == 1:
        os._exit(0)
    compiled(X)


if sys.argv[1] == "agree":
    dist.init_process_group("gloo")
    through_torch()
    dynamo_xla.init_distributed()
    in_xla()
else:
    dynamo_xla.init_distributed(timeout=int(sys.argv[2]))
    one_rank_dies()
