"""Give a custom op a JAX rule, so that it no longer splits the graph."""

import jax
import jax.numpy as jnp
import torch

import dynamo_xla


@torch.library.custom_op("example::soft_clip", mutates_args=())
def soft_clip(x: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


soft_clip.register_fake(lambda x, limit: torch.empty_like(x))


@dynamo_xla.register_lowering(soft_clip)
def soft_clip_rule(x: jax.Array, limit: float) -> jax.Array:
    return limit * jnp.tanh(x / limit)


x = torch.randn(8)
compiled = dynamo_xla.compile(lambda x: soft_clip(x * 3, 2.0) + 1, full_graph=True)
torch.testing.assert_close(compiled(x), soft_clip(x * 3, 2.0) + 1)
print(dynamo_xla.metrics.report())
