"""A data-parallel step, gradient all-reduce included, as one execution on each rank.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 docs/examples/data_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import dynamo_xla

dynamo_xla.init_distributed()
torch.manual_seed(0)  # the same weights on every rank
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


@dynamo_xla.compile(full_graph=True)
def step(x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    (loss / dist.get_world_size()).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    return loss


torch.manual_seed(1 + dist.get_rank())  # and different data
x, y = torch.randn(32, 16), torch.randint(4, (32,))
losses = [step(x, y).item() for _ in range(20)]
print(f"Rank {dist.get_rank()}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
assert dynamo_xla.metrics.snapshot().executions == 20 and losses[-1] < losses[0]
dist.destroy_process_group()
