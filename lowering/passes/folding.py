"""Batch norm folded into the frozen weights of the convolution before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.compat import modes, node_meta
from dynamo_xla.lowering import nodes

aten = torch.ops.aten
_DERIVED = "xla_derived"


def fold_batch_norms(graph: Graph, frozen: set[Node]) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if node.args[1] in frozen and not node.args[6]:
            _fold_into(node, frozen)


def is_derived(node: Node) -> bool:
    return _DERIVED in node.meta


def derived(before: Node, function: Callable[..., Tensor], *args: Any) -> Node:
    """A node that computes a form of some frozen weights. The caller runs it once, in torch."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    examples = nodes.example(args)
    with modes.fake_mode_of(nodes.tensors_in(examples)[0]):
        node.meta[node_meta.EXAMPLE] = function(*examples)
    node.meta[_DERIVED] = True
    return node


def _fold_into(convolution: Node, frozen: set[Node]) -> None:
    norm = next(iter(convolution.users))
    if (
        len(convolution.users) > 1
        or norm.target is not aten._native_batch_norm_legit_no_training.default
    ):
        return
    _, gain, shift, mean, variance, _, eps = norm.args
    _, weight, bias, *_ = convolution.args
    constants = [each for each in (bias, gain, shift, mean, variance) if each is not None]
    is_wide = nodes.example(weight).dtype.itemsize >= 4  # 16 bits would round a second time
    inputs = all(isinstance(c, Node) and c in frozen and c.op == "placeholder" for c in constants)
    if not (is_wide and inputs and all(user.args[1] == 0 for user in norm.users)):
        return
    convolution.update_arg(1, derived(convolution, _scaled, weight, gain, variance, eps))
    convolution.update_arg(
        2, derived(convolution, _shifted, mean, bias, gain, shift, variance, eps)
    )
    for user in list(norm.users):
        user.replace_all_uses_with(convolution)
        norm.graph.erase_node(user)
    norm.graph.erase_node(norm)


def _scale(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    return (variance.double() + eps).rsqrt() * (1 if gain is None else gain)


def _scaled(weight: Tensor, gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    return (weight * _scale(gain, variance, eps).view(-1, *[1] * (weight.dim() - 1))).to(
        weight.dtype
    )


def _shifted(
    mean: Tensor, bias: Any, gain: Any, shift: Any, variance: Tensor, eps: float
) -> Tensor:
    moved = ((0 if bias is None else bias) - mean) * _scale(gain, variance, eps)
    return (moved + (0 if shift is None else shift)).to(mean.dtype)
