"""Training a torch model through one of JAX's solvers, as one executable for the whole step."""

import copy
from collections.abc import Callable

import jax
import torch
from jax import Array
from torch import Tensor, nn

import dynamo_xla


def ridge(features: Array, targets: Array, penalty: float) -> Array:
    """The weights of a ridge regression, by conjugate gradients."""

    def normal_matrix_times(w: Array) -> Array:
        return features.T @ (features @ w) + penalty * w

    return jax.scipy.sparse.linalg.cg(normal_matrix_times, features.T @ targets, tol=1e-7)[0]


def solve_in_jax(features: Tensor, targets: Tensor) -> Tensor:
    return dynamo_xla.call_jax(ridge, (features, targets), {"penalty": 1.0})


def solve_in_torch(features: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.solve(features.T @ features + torch.eye(8), features.T @ targets)


def training_step(model: nn.Module, solve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Learns features on which a regression, fitted to one half of the data, predicts the other."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        features = model(x)
        loss = (features[32:] @ solve(features[:32], y[:32]) - y[32:]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


torch.manual_seed(0)
x = torch.randn(64, 2)
y = (x[:, 0] * x[:, 1]).tanh()
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
plain_step = training_step(copy.deepcopy(model), solve_in_torch)
step = dynamo_xla.compile(training_step(model, solve_in_jax), full_graph=True)

losses = torch.tensor([[step(x, y), plain_step(x, y)] for _ in range(30)])
print(f"loss: {losses[0, 0]:.3f} at first, {losses[-1, 0]:.3f} at last")
print("agrees with plain torch:", torch.allclose(*losses.T, rtol=1e-3))
print("executions:", dynamo_xla.metrics.snapshot().executions)
