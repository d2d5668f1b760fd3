"""Frozen weights, stored in the order in which the CPU's rules are going to read them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.passes.folding import derived
from dynamo_xla.lowering.targets.cpu.convolution import Algorithm, choose
from dynamo_xla.lowering.targets.cpu.matmul import has_few_rows
from dynamo_xla.lowering.targets.cpu.target import CPU

aten = torch.ops.aten


def repack(graph: Graph, frozen: set[Node]) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if node.args[1] in frozen and not node.args[6]:
            _repack_kernel(node)
    for target, position in ((aten.addmm.default, 2), (aten.mm.default, 1)):
        for node in graph.find_nodes(op="call_function", target=target):
            weight: Any = node.args[position]
            is_streamed = has_few_rows(symints.size_hint(nodes.example(node).shape[0]))
            if is_streamed and weight in frozen and nodes.example(weight).is_contiguous():
                node.update_arg(position, derived(node, _by_outputs, weight))


CPU.frozen_passes.append(repack)


def _repack_kernel(convolution: Node) -> None:
    x, weight = nodes.example(convolution.args[:2])
    pixels = math.prod(map(symints.size_hint, (x.shape[0], *x.shape[2:])))
    window = Window.of(weight, *convolution.args[3:])
    layouts = {
        Algorithm.XLAS_OWN: _spatial_first,
        Algorithm.IM2COL_GROUPED: _spatial_first,
        Algorithm.IM2COL: _channels_last,
        Algorithm.WINOGRAD: _by_taps,
    }
    if layout := layouts.get(choose(pixels, weight.shape, window, weight.is_floating_point())):
        convolution.update_arg(1, derived(convolution, layout, convolution.args[1]))


def _spatial_first(weight: Tensor) -> Tensor:
    """The same tensor, stored as XLA convolves: spatial dimensions, inputs, outputs."""
    stored = _row_major(weight.movedim((1, 0), (-2, -1)))
    return stored.movedim((-2, -1), (1, 0))


def _by_taps(weight: Tensor) -> Tensor:
    return _row_major(weight.permute(2, 3, 0, 1)).permute(2, 3, 0, 1)


def _channels_last(weight: Tensor) -> Tensor:
    return _row_major(weight.movedim(1, -1)).movedim(-1, 1)


def _by_outputs(weight: Tensor) -> Tensor:
    """As `nn.Linear` stores it, which `matmul.py` reads fastest when there are few rows."""
    return _row_major(weight.T).T


def _row_major(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.contiguous_format)
