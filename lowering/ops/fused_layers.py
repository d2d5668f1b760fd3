"""Recurrent layers as torch fuses them for CUDA, in terms of other ops.

For cuDNN's batch norm and the fused RMS norm, torch's own decompositions serve.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.passes.recurrent import stacked_layers
from dynamo_xla.lowering.registry import decomposes

_CUDNN_MODES = "rnn_relu", "rnn_tanh", "lstm", "gru"


@decomposes(aten._cudnn_rnn.default)
def cudnn_rnn(
    x: Tensor,
    weights: Sequence[Tensor],
    per_cell: int,
    flat_weights: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    mode: int,
    hidden_size: int,
    projected_size: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_sizes: Sequence[int],
    dropout_state: Tensor | None,
) -> Any:
    if batch_sizes:  # a packed sequence
        return NotImplemented
    state = hidden if cell is None else (hidden, cell)
    options = per_cell >= 4, layers, dropout, training, bidirectional, batch_first
    output, hidden, *cells = stacked_layers(_CUDNN_MODES[mode], x, state, weights, *options)
    last_cell = cells[0] if cells else torch.empty(0)
    return output, hidden, last_cell, x.new_empty(0, dtype=torch.uint8), flat_weights


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@decomposes(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """One LSTM step. The last result holds the four gates, for the backward pass."""
    terms = [_wide(x) for x in (from_input, from_hidden, input_bias, hidden_bias) if x is not None]
    admit, keep, content, show = sum(terms[1:], terms[0]).chunk(4, 1)
    gates = admit.sigmoid(), keep.sigmoid(), content.tanh(), show.sigmoid()
    new_cell = gates[1] * cell + gates[0] * gates[2]
    return gates[3] * new_cell.tanh(), new_cell, torch.cat(gates, 1)


@decomposes(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, keep, content, show = _wide(gates).chunk(4, 1)
    squashed = _wide(new_cell).tanh()
    outer = torch.zeros_like(squashed) if grad_hidden is None else _wide(grad_hidden)
    inner = outer * show * (1 - squashed * squashed) + (0 if grad_cell is None else grad_cell)
    slopes = (
        inner * content * admit * (1 - admit),
        inner * cell * keep * (1 - keep),
        inner * admit * (1 - content * content),
        outer * squashed * show * (1 - show),
    )
    grad_gates = torch.cat(slopes, 1)
    return grad_gates, inner * keep, grad_gates.sum(0) if has_bias else None
