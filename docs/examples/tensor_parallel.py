"""Train with the batch split two ways and the hidden layer split two ways, on four CPU devices."""

import jax
import torch
import torch.nn.functional as F
from jax.sharding import PartitionSpec as P
from torch import Tensor, nn

import dynamo_xla

jax.config.update("jax_num_cpu_devices", 4)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


@dynamo_xla.compile(
    full_graph=True,
    mesh=jax.make_mesh((2, 2), ("data", "model")),
    in_specs={"x": P("data"), "y": P("data")},
    param_specs={"0.*": P("model"), "2.weight": P(None, "model")},
)
def step(x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


x, y = torch.randn(32, 16), torch.randint(4, (32,))
losses = [step(x, y).item() for _ in range(20)]
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 2
