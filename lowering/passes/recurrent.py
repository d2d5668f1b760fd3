"""Replacing torch's RNN calls in Dynamo's graph, before AOTAutograd can unroll them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from dynamo_xla.compat import graphs, operators
from dynamo_xla.lowering.ops.recurrent import recurrence

_KINDS = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}


def traced_as_scans() -> contextlib.AbstractContextManager[None]:
    """Keep a recurrent layer whole while Dynamo traces it.

    Dynamo would unroll a layer to learn its shapes, and so fix the length.
    """
    ops = {getattr(torch.ops.aten, kind).input: kind for kind in _KINDS.values()}
    return operators.traced_as({op: functools.partial(stacked_layers, ops[op]) for op in ops})


def scan_recurrent_layers(module: GraphModule) -> None:
    def scan(node: Node) -> bool:
        # A packed sequence has its batch sizes second, and so its weights fourth.
        if node.target not in _KINDS or not isinstance(node.args[3], bool):
            return False
        node.args, node.target = (_KINDS[node.target], *node.args), stacked_layers
        return True

    graphs.rewrite_calls(module, scan)


def stacked_layers(
    kind: str,
    x: Tensor,
    state: Any,
    parameters: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    hidden, cell = state if kind == "lstm" else (state, state)
    directions = 2 if bidirectional else 1
    per_cell = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    results: list[list[Tensor]] = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        for reverse in (False, True)[:directions]:
            index = len(results)
            input_weight, weight, *rest = parameters[index * per_cell : (index + 1) * per_cell]
            if not has_bias:
                rest = [None, weight.new_zeros(len(weight)), *rest]  # type: ignore[list-item]
            gates = F.linear(x, input_weight, rest[0])
            operands = gates, hidden[index], cell[index], weight, *rest[1:]
            results.append(recurrence(kind, reverse, [each.to(gates.dtype) for each in operands]))
        x = torch.cat([result[0] for result in results[-directions:]], -1)
    final = [
        torch.stack([r[part] for r in results]) for part in ((1, 2) if kind == "lstm" else (1,))
    ]
    return x.transpose(0, 1) if batch_first else x, *final
