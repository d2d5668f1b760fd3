"""Computing the gradients of weights and biases as soon as they can be.

XLA would put them off to the end of a step, and keep their activations in memory until then.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.targets.cpu.kernels.target import kernel_rule, takes, without_kernel

_DUE = "due before the next matmul"


def due_soon(gradient: Array) -> Array:
    graph = context.current().graph
    context.note(graph, _DUE, [*(context.noted(graph, _DUE) or ()), gradient])
    return gradient


def after_those_due(x: Array) -> Array:
    graph = context.current().graph
    due = context.noted(graph, _DUE)
    context.note(graph, _DUE, None)
    return lax.optimization_barrier((x, *due))[0] if due else x


@kernel_rule(aten.sum.dim_IntList)
def bias_gradient(
    x: Array, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None
) -> Array | None:
    if x.ndim != 2 or list(dims or ()) != [0] or not takes(x):
        return None
    # XLA drops what only a barrier reads, as it would once it had merged the reshapes that follow.
    return due_soon(lax.optimization_barrier(without_kernel(x, dims, keepdim, dtype=dtype)))
