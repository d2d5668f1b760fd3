"""Removing the copies of key and value heads before grouped-query attention, which shares them
itself.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.lowering import nodes

aten = torch.ops.aten
_REPEAT = (
    aten._unsafe_view.default,
    aten.clone.default,
    aten.expand.default,
    aten.unsqueeze.default,
)


def share_repeated_heads(graph: Graph) -> None:
    target = aten._scaled_dot_product_flash_attention_for_cpu.default
    copies: set[Node] = set()
    for attention in graph.find_nodes(op="call_function", target=target):
        key, value = map(_repeat_chain, attention.args[1:3])
        if key and value and _heads(key[-1]) == _heads(value[-1]):
            attention.update_arg(1, key[-1])
            attention.update_arg(2, value[-1])
            copies.update(key[:-1], value[:-1])
    if copies:
        nodes.remove_unused(graph, copies.__contains__)


def _heads(node: Node) -> str:
    return str(nodes.example(node).shape[1])


def _repeat_chain(node: Any) -> list[Node] | None:
    """The nodes of `x[:, :, None].expand(...).reshape(...)`, from its result back to `x`."""
    chain = [node]
    for target in _REPEAT:
        if chain[-1].target is not target:
            return None
        chain.append(nodes.source_of(chain[-1]))
    # As text, because comparing symbolic sizes would add guards.
    result, _, expanded, _, source = ([*map(str, nodes.example(n).shape)] for n in chain)
    repeats_heads = (
        len(source) == 4 and chain[3].args[1] == 2 and expanded[:2] + expanded[3:] == source
    )
    return chain if repeats_heads and result[:1] + result[2:] == source[:1] + source[2:] else None
