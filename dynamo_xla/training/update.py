"""One parameter's update as a single op, so that tracing a large model stays quick."""

import types
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from dynamo_xla.dtypes import numpy_copy, tensor_copy
from dynamo_xla.lowering import context
from dynamo_xla.lowering.promotion import widened
from dynamo_xla.lowering.registry import lowers
from dynamo_xla.training import stock
from dynamo_xla.training.stock import UpdateSpec


def hyperparameters(spec: UpdateSpec, numbers: Any, dtype: Any) -> types.SimpleNamespace:
    return types.SimpleNamespace(
        **stock.STOCK[spec.kind].named(numbers),
        **{flag: flag in spec.flags for flag in stock.FLAGS},
        **spec.constants,
        machine_eps=float(jnp.finfo(dtype).eps),
    )


def _apply(xp: Any, spec: UpdateSpec, numbers: Any, grad: Any, old: Sequence[Any]) -> Any:
    optimizer, dtype = stock.STOCK[spec.kind], widened(old[0].dtype)
    h = hyperparameters(spec, numbers, old[0].dtype)
    state = {
        key: value.astype(np.float64 if key in stock.SCALAR_STATE else dtype)
        for key, value in zip(spec.state, old[1:], strict=True)
    }
    if "step" in state:
        state["step"] += 1
    grad = grad.astype(dtype)
    new = optimizer.formula(
        xp,
        old[0].astype(dtype),
        -grad if h.maximize else grad,
        state,
        h,
        lambda coefficient: xp.asarray(coefficient, dtype),
    )
    results = zip([new, *(state[key] for key in spec.state)], old, strict=True)
    return [xp.asarray(value, before.dtype) for value, before in results]


@torch.library.custom_op("dynamo_xla::optimizer_update", mutates_args=())
def optimizer_update(spec: str, numbers: Tensor, grad: Tensor, old: list[Tensor]) -> list[Tensor]:
    """Compute the new values of a parameter and its state."""
    arrays = [numpy_copy(tensor) for tensor in (numbers, grad, *old)]
    with np.errstate(all="ignore"):
        results = _apply(np, UpdateSpec.decoded(spec), arrays[0], arrays[1], arrays[2:])
    return [
        torch.empty_like(t).copy_(tensor_copy(new)) for t, new in zip(old, results, strict=True)
    ]


optimizer_update.register_fake(lambda spec, numbers, grad, old: [*map(torch.empty_like, old)])


@lowers(optimizer_update)
def _rule(spec: str, numbers: Array, grad: Array, old: Sequence[Array]) -> list[Array]:
    return _apply(jnp, UpdateSpec.decoded(spec), unpacked(numbers), grad, old)


def unpacked(numbers: Array) -> list[Array]:
    """A group's numbers as scalars, which all its parameters share."""
    scalars = context.noted(numbers, "unpacked") or list(numbers)
    context.note(numbers, "unpacked", scalars)
    return scalars


@torch.compiler.allow_in_graph
def update_in_place(
    spec: str, numbers: Tensor, grad: Tensor, old: list[Tensor], skips: Tensor | None, kept: int
) -> None:
    """Update a parameter and its state.

    The tensor at position `kept`, if there is one, is only read.
    """
    news = optimizer_update(spec, numbers, grad, old)
    for at, (tensor, new) in enumerate(zip(old, news, strict=True)):
        if at != kept:
            tensor.copy_(new if skips is None else torch.where(skips.to(new.device), tensor, new))
