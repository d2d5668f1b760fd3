"""Rewrites for frozen weights: batch norm folded into convolutions, and better weight layouts.

Each rewrite only adds nodes that depend on weights alone. The caller computes those once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.convolution import Window, has_few_pixels
from dynamo_xla.lowering.ops.matmul import has_few_rows

aten = torch.ops.aten


def is_repack(node: Node) -> bool:
    return getattr(node.target, "__module__", None) == __name__


def repack(graph: Graph, frozen: set[Node]) -> None:
    for node in list(graph.find_nodes(op="call_function", target=aten.convolution.default)):
        if node.args[1] in frozen and not node.args[6]:
            _fold_batch_norm(node, frozen)
            _repack_kernel(node)
    for target, position in ((aten.addmm.default, 2), (aten.mm.default, 1)):
        for node in list(graph.find_nodes(op="call_function", target=target)):
            weight: Any = node.args[position]
            is_streamed = has_few_rows(symints.size_hint(nodes.example(node).shape[0]))
            if is_streamed and weight in frozen and nodes.example(weight).is_contiguous():
                node.update_arg(position, _derived(node, _by_outputs, weight))


def _repack_kernel(convolution: Node) -> None:
    """Store the weight in the order in which `ops/convolution.py` is going to read it."""
    weight = nodes.example(convolution.args[1])
    outputs, inputs, *kernel = weight.shape
    if inputs == 1 or set(kernel) == {1} or kernel == list(convolution.args[3]):  # type: ignore[arg-type]
        return
    pixels = symints.size_hint(nodes.example(convolution).numel()) // outputs
    by_columns = convolution.args[8] == 1 and has_few_pixels(pixels, outputs)
    layout = _channels_last if by_columns else _spatial_first
    if Window.of(weight, *convolution.args[3:]).suits_winograd(pixels, weight):
        layout = _by_taps
    convolution.update_arg(1, _derived(convolution, layout, convolution.args[1]))


def _derived(before: Node, function: Callable[..., Tensor], *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    examples = nodes.example(args)
    with nodes.tensors_in(examples)[0].fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = function(*examples)
    return node


def _fold_batch_norm(convolution: Node, frozen: set[Node]) -> None:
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
    convolution.update_arg(1, _derived(convolution, _scaled, weight, gain, variance, eps))
    convolution.update_arg(
        2, _derived(convolution, _shifted, mean, bias, gain, shift, variance, eps)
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


def _spatial_first(weight: Tensor) -> Tensor:
    """The same tensor, stored as XLA convolves: spatial dimensions, inputs, outputs."""
    stored = _row_major(weight.movedim((1, 0), (-2, -1)))
    return stored.movedim((-2, -1), (1, 0))


def _by_taps(weight: Tensor) -> Tensor:
    return _row_major(weight.permute(2, 3, 0, 1)).permute(2, 3, 0, 1)


def _channels_last(weight: Tensor) -> Tensor:
    return _row_major(weight.movedim(1, -1)).movedim(-1, 1)


def _by_outputs(weight: Tensor) -> Tensor:
    """As `nn.Linear` stores it, which `ops/matmul.py` reads fastest when there are few rows."""
    return _row_major(weight.T).T


def _row_major(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.contiguous_format)
