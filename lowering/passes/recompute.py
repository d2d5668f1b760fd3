"""Activation checkpointing: recomputing forward values in the backward pass."""

from typing import Any

import torch
from jax import Array, lax
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from dynamo_xla.compat import node_meta
from dynamo_xla.lowering import nodes, support
from dynamo_xla.lowering.registry import lowers

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_random_results(joint: Graph) -> list[Node]:
    """Keep the backward graph from drawing the forward pass's numbers again. Returns the draws."""
    draws = [
        node for node in support.random_ops(joint) if not node_meta.is_of_the_backward_graph(node)
    ]
    for node in draws:
        for each in (node, *filter(nodes.is_getitem, node.users)):
            each.meta[node_meta.CHECKPOINT_POLICY] = CheckpointPolicy.MUST_SAVE
    return draws


@torch.library.custom_op("dynamo_xla::not_before", mutates_args=())
def not_before(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`x`, but hidden from XLA until `other` exists, so that a recomputation is not merged away."""
    return x.clone()


not_before.register_fake(lambda x, other: torch.empty_like(x))


@lowers(not_before)
def _not_before(x: Array, other: Array) -> Array:
    # Twice, as XLA drops an operand that one barrier alone reads, which a view may come to be.
    return lax.optimization_barrier((lax.optimization_barrier((x, other))[0], other))[0]


def duplicate_checkpointed(graph: Graph) -> None:
    """In a graph with a traced `backward()`, give that pass its own copy of checkpointed ops.

    A copy keeps its original's `random_site`, so both draw the same numbers.
    """
    checkpointed = {node for node in graph.nodes if _is_checkpointed(node)}
    if not checkpointed:
        return
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node, index in order.items():
        node.meta[nodes.RANDOM_SITE] = index
    copies: dict[Node, Node] = {}
    for node in order:
        if not node_meta.in_backward(node):
            continue
        gradient = next(filter(_is_backward_tensor, node.all_input_nodes), None)
        missing = _ancestors(node, checkpointed, copies)
        if missing and gradient is None and nodes.is_view(node):
            checkpointed.add(node)  # a view of a saved value; it moves with its first real use
            continue
        with graph.inserting_before(node):
            hidden: dict[Node, Node] = {}
            for original in sorted(missing, key=order.__getitem__):
                copies[original] = _copy(original, copies, hidden, gradient)
        for arg in node.all_input_nodes:
            if arg in copies:
                node.replace_input_with(arg, copies[arg])
    # An original that only its copy stands for still takes its turn at the generator.
    nodes.remove_unused(graph, (checkpointed - {*support.random_ops(graph)}).__contains__)


def _is_checkpointed(node: Node) -> bool:
    if node.meta.get(node_meta.CHECKPOINT_POLICY) not in _RECOMPUTE or node_meta.in_backward(node):
        return False
    if nodes.is_getitem(node) and not _is_checkpointed(nodes.source_of(node)):
        return False
    # What passes from one checkpointed block to the next is kept; the rest is recomputed from it.
    block = node.meta.get(node_meta.CHECKPOINT_BLOCK)
    feeds_later_block = any(
        not node_meta.in_backward(user)
        and user.meta.get(node_meta.CHECKPOINT_BLOCK, block) != block
        for user in node.users
    )
    runs_in_xla = not support.is_tensor_op(node) or support.unsupported_reason(node) is None
    return not feeds_later_block and runs_in_xla and not nodes.is_number(node)


def _is_backward_tensor(node: Node) -> bool:
    is_tensor = isinstance(nodes.example(node), torch.Tensor)
    return (is_tensor and node_meta.in_backward(node) and not nodes.is_view(node)) or (
        is_tensor and nodes.is_view(node) and _is_backward_tensor(nodes.view_root(node))
    )


def _ancestors(node: Node, checkpointed: set[Node], copies: dict[Node, Node]) -> set[Node]:
    found: set[Node] = set()
    pending = [node]
    while pending:
        for arg in pending.pop().all_input_nodes:
            if arg in checkpointed and arg not in copies and arg not in found:
                found.add(arg)
                pending.append(arg)
    return found


def _copy(
    original: Node, copies: dict[Node, Node], hidden: dict[Node, Node], gradient: Node | None
) -> Node:
    graph = original.graph

    def operand(arg: Node) -> Any:
        if arg in copies:
            return copies[arg]
        if (
            gradient is None
            or nodes.is_weight(arg)
            or not isinstance(nodes.example(arg), torch.Tensor)
        ):
            return arg
        if arg not in hidden:
            hidden[arg] = graph.call_function(
                torch.ops.dynamo_xla.not_before.default, (arg, gradient)
            )
            hidden[arg].meta[node_meta.EXAMPLE] = arg.meta[node_meta.EXAMPLE]
        return hidden[arg]

    return graph.node_copy(original, operand)
