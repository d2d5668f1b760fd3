"""LSTM, GRU and plain RNN layers as one scan each, however long the sequence.

torch would unroll them while tracing. `passes/recurrent.py` calls the op defined here instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from dynamo_xla.lowering import context
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers


def _cell(xp: Any, kind: str, gates: Any, hidden: Any, cell: Any, weights: Sequence[Any]) -> Any:
    """One time step, in torch or in JAX. `gates` is the input's share of the gates."""
    sigmoid, relu = (torch.sigmoid, torch.relu) if xp is torch else (jax.nn.sigmoid, jax.nn.relu)
    weight, bias, *projection = weights
    recurrent, size = hidden @ weight.T + bias, cell.shape[-1]

    def gate(values: Any, index: int) -> Any:
        return values[:, index * size : (index + 1) * size]

    total = gates + recurrent
    if kind == "gru":
        candidate = xp.tanh(gate(gates, 2) + sigmoid(gate(total, 0)) * gate(recurrent, 2))
        return candidate + sigmoid(gate(total, 1)) * (hidden - candidate), cell
    if kind != "lstm":
        return (xp.tanh if kind == "rnn_tanh" else relu)(total), cell
    cell = sigmoid(gate(total, 1)) * cell + sigmoid(gate(total, 0)) * xp.tanh(gate(total, 2))
    hidden = sigmoid(gate(total, 3)) * xp.tanh(cell)
    return hidden @ projection[0].T if projection else hidden, cell


def _in_torch(kind: str, reverse: bool, operands: Sequence[Tensor]) -> list[Tensor]:
    gates, hidden, cell, *weights = operands
    outputs = []
    for step in gates.flip(0) if reverse else gates:
        hidden, cell = _cell(torch, kind, step, hidden, cell, weights)
        outputs.append(hidden)
    return [torch.stack(outputs[::-1] if reverse else outputs), hidden.clone(), cell.clone()]


@torch.library.custom_op("dynamo_xla::recurrence", mutates_args=())
def recurrence(kind: str, reverse: bool, operands: list[Tensor]) -> list[Tensor]:
    """From [gates, hidden, cell, weight, bias, projection?] to [outputs, hidden, cell]."""
    return _in_torch(kind, reverse, operands)


@torch.library.custom_op("dynamo_xla::recurrence_backward", mutates_args=())
def recurrence_backward(
    kind: str, reverse: bool, operands: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda *xs: _in_torch(kind, reverse, xs), *operands)[1]
    return [grad.clone(memory_format=torch.contiguous_format) for grad in pull_back(list(grads))]


@recurrence.register_fake
def _recurrence_shapes(kind: str, reverse: bool, operands: list[Tensor]) -> list[Tensor]:
    gates, hidden, cell = operands[:3]
    return [gates.new_empty(s) for s in ((gates.shape[0], *hidden.shape), hidden.shape, cell.shape)]


@recurrence_backward.register_fake
def _gradient_shapes(kind: str, reverse: bool, operands: list[Tensor], grads: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.kind, ctx.reverse, operands = inputs
    ctx.save_for_backward(*operands)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    return None, None, recurrence_backward(ctx.kind, ctx.reverse, list(ctx.saved_tensors), grads)


recurrence.register_autograd(_differentiate, setup_context=_save)


@context.building_block
def time_step(kind: str, gates: Array, hidden: Array, cell: Array, weights: Sequence[Array]) -> Any:
    return _cell(jnp, kind, gates, hidden, cell, weights)


def scanned(kind: str, reverse: bool, steps: Any = None) -> Callable[..., list[Array]]:
    """If `steps` is an array, later steps leave the state as it is."""

    def run(*operands: Array) -> list[Array]:
        gates, hidden, cell, *weights = map(widen, operands)

        def step(old: tuple[Array, Array], item: tuple[Array, Any]) -> tuple[Any, Array]:
            state = time_step(kind, item[0], *old, weights)
            if item[1] is not None:
                state = jax.tree.map(functools.partial(jnp.where, item[1]), state, old)
            return state, state[0]

        is_true = jnp.arange(gates.shape[0]) < steps if isinstance(steps, Array) else None
        state, outputs = lax.scan(step, (hidden, cell), (gates, is_true), reverse=reverse)
        return [outputs, *state]

    return run


@lowers(recurrence)
def _recurrence(kind: str, reverse: bool, operands: Sequence[Array]) -> list[Array]:
    return scanned(kind, reverse)(*operands)


@lowers(recurrence_backward)
def _recurrence_backward(
    kind: str, reverse: bool, operands: Sequence[Array], grads: Sequence[Array]
) -> Sequence[Array]:
    return jax.vjp(scanned(kind, reverse), *operands)[1]([widen(grad) for grad in grads])
