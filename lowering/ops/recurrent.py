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
from dynamo_xla.lowering.padding.rules import (
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

Pair = tuple[Array, Array]
_FUNCTIONS: dict[Any, tuple[Any, ...]] = {
    torch: (torch.sigmoid, torch.relu, torch.tensor_split),
    jnp: (jax.nn.sigmoid, jax.nn.relu, jnp.split),
}


def _cell(xp: Any, kind: str, gates: Any, recurrent: Any, hidden: Any, cell: Any) -> Any:
    """One time step, in torch or in JAX, from the input's and the state's share of the gates."""
    sigmoid, relu, split = _FUNCTIONS[xp]
    if kind == "gru":
        (reset, keep, new), (own_reset, own_keep, own) = split(gates, 3, 1), split(recurrent, 3, 1)
        candidate = xp.tanh(new + sigmoid(reset + own_reset) * own)
        return candidate + sigmoid(keep + own_keep) * (hidden - candidate), cell
    if kind != "lstm":
        return (xp.tanh if kind == "rnn_tanh" else relu)(gates + recurrent), cell
    admit, keep, new, show = split(gates + recurrent, 4, 1)
    cell = sigmoid(keep) * cell + sigmoid(admit) * xp.tanh(new)
    return sigmoid(show) * xp.tanh(cell), cell


def _in_torch(kind: str, reverse: bool, operands: Sequence[Tensor]) -> list[Tensor]:
    gates, hidden, cell, weight, bias, *projection = operands
    outputs = []
    for step in gates.flip(0) if reverse else gates:
        hidden, cell = _cell(torch, kind, step, hidden @ weight.T + bias, hidden, cell)
        hidden = hidden @ projection[0].T if projection else hidden
        outputs.append(hidden)
    return [torch.stack(outputs[::-1] if reverse else outputs), hidden.clone(), cell.clone()]


@torch.library.custom_op("dynamo_xla::recurrence", mutates_args=())
def recurrence(kind: str, reverse: bool, operands: list[Tensor]) -> list[Tensor]:
    """One recurrent layer: from [gates, hidden, cell, weight, bias, projection?] to [outputs,
    hidden, cell].
    """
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
def matmul(x: Array, y: Array) -> Array:
    return x @ y


@context.building_block
def in_memory(value: Array) -> Array:
    """Mark a value that a target may materialise, rather than recompute in each reader."""
    return value


@context.building_block
def linear(weight: Array, rows: Any) -> Callable[[Array], Array]:
    """`x @ weight.T` for an `x` of so many rows, with the weight laid out once for all steps."""
    turned = in_memory(weight.T)
    return lambda x: matmul(x, turned)


class _Layer:
    """One recurrent layer as a scan.

    If `steps` is an array, later steps leave the state as it is.
    """

    def __init__(self, kind: str, reverse: bool, operands: Sequence[Array], steps: Any) -> None:
        self.kind, self.reverse = kind, reverse
        self.gates, hidden, cell, self.weight, self.bias, *self.projection = map(widen, operands)
        self.start = hidden, cell
        self.is_true = jnp.arange(self.gates.shape[0]) < steps if isinstance(steps, Array) else None

    def forward(self) -> tuple[Pair, tuple[Array, ...]]:
        """The last state, and each step's output, recurrent share of the gates and old state."""
        layers = [linear(matrix, self.gates.shape[1]) for matrix in (self.weight, *self.projection)]

        def step(old: Pair, item: tuple[Array, Any]) -> tuple[Pair, tuple[Array, ...]]:
            recurrent = layers[0](old[0]) + self.bias
            hidden, cell = _cell(jnp, self.kind, in_memory(item[0]), recurrent, *old)
            hidden = layers[1](hidden) if self.projection else hidden
            state = jax.tree.map(in_memory, _where(item[1], (hidden, cell), old))
            return state, (state[0], recurrent, *old)

        return lax.scan(step, self.start, (self.gates, self.is_true), reverse=self.reverse)

    def backward(self, outputs: Array, hidden: Array, cell: Array) -> list[Array]:
        """Backpropagate through time.

        The loop carries only the state's gradient, and each weight's is one matmul after it.
        """
        layers = [
            linear(matrix.T, self.gates.shape[1]) for matrix in (self.weight, *self.projection)
        ]

        def step(later: Pair, item: Any) -> tuple[Pair, Any]:
            is_true, output, *given = item
            state = later[0] + output, later[1]
            (unprojected, _), pull_back = jax.vjp(
                functools.partial(_cell, jnp, self.kind), *map(in_memory, given)
            )
            inner = layers[1](state[0]) if self.projection else state[0]
            gates, recurrent, hidden, cell = map(in_memory, pull_back((inner, state[1])))
            earlier = hidden + layers[0](recurrent), cell
            factors = gates, recurrent, given[2], state[0], unprojected
            zeros = jax.tree.map(jnp.zeros_like, factors)
            return _where(is_true, earlier, state), _where(is_true, factors, zeros)

        items = self.is_true, outputs, self.gates, *self.forward()[1][1:]
        start, (gates, *factors) = lax.scan(step, (hidden, cell), items, reverse=not self.reverse)
        rows = [lax.collapse(factor, 0, 2) for factor in factors]
        projection = [matmul(rows[2].T, rows[3])] if self.projection else []
        return [gates, *start, matmul(rows[0].T, rows[1]), rows[0].sum(0), *projection]


def _where(is_true: Array | None, new: Any, old: Any) -> Any:
    return new if is_true is None else jax.tree.map(functools.partial(jnp.where, is_true), new, old)


@lowers(recurrence)
def scanned(kind: str, reverse: bool, operands: Sequence[Array], steps: Any = None) -> list[Array]:
    state, (outputs, *_) = _Layer(kind, reverse, operands, steps).forward()
    return [outputs, *state]


def _recurrent_labels(sequence: Operand, *states: Operand) -> dict[Operand, Any]:
    return {sequence: [ORDERED, "batch"]} | {state: ["batch"] for state in states[:2]}


_RECURRENT_RESULTS: tuple[list[str], ...] = [ORDERED, "batch"], ["batch"], ["batch"], []


@padding_rule(recurrence)
def recurrence_padding(
    result: Operand, kind: str, reverse: bool, operands: Sequence[Operand]
) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        steps = op[operands[0]].size(0).true
        return scanned(kind, reverse, [op[x].array for x in operands], steps)

    return PaddingRule(_recurrent_labels(*operands), _RECURRENT_RESULTS, lower=lower)


@lowers(recurrence_backward)
def scanned_backward(
    kind: str, reverse: bool, operands: Sequence[Array], grads: Sequence[Array], steps: Any = None
) -> list[Array]:
    return _Layer(kind, reverse, operands, steps).backward(*map(widen, grads))


@padding_rule(recurrence_backward)
def recurrence_backward_padding(
    result: Operand, kind: str, reverse: bool, operands: Sequence[Operand], grads: Sequence[Operand]
) -> PaddingRule:
    def lower(op: PaddedOp) -> Any:
        given, pulled = ([op[x].array for x in each] for each in (operands, grads))
        steps = op[operands[0]].size(0).true
        return scanned_backward(kind, reverse, given, pulled, steps)

    labels = _recurrent_labels(*operands) | _recurrent_labels(*grads)
    return PaddingRule(labels, _RECURRENT_RESULTS, reduced=[ORDERED, "batch"], lower=lower)
