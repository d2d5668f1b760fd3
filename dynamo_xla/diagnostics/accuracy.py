"""Finding the first op of a segment whose result in XLA differs from eager's."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from dynamo_xla.diagnostics.report import Divergence
from dynamo_xla.graph.history import History
from dynamo_xla.graph.segment import Call, Segment
from dynamo_xla.lowering import nodes, support

#: By bytes per real number, and relative to a result's largest element.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-7}


def first_divergence(segment: Segment, call: Call) -> Divergence | None:
    """Runs the segment once more, with every intermediate result as an output."""
    tensors, scalars, static = map(list, call[:3])  # type: ignore[call-overload]
    compared = _comparable(segment.graph)
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(segment.graph, copies)
    graph.output([copies[node] for node in compared])
    probe = dataclasses.replace(segment, graph=graph, updated=(), history=History("", quiet=True))
    seeds = np.zeros(len(support.random_ops(graph)), np.int64)  # their results are not compared
    actual = probe.run(tensors, scalars, static, seeds if len(seeds) else None)
    expected = segment.eager_values([*tensors, *scalars, *static])
    for node, ours in zip(compared, actual, strict=True):
        if (error := excess_error(ours, expected[node])) is not None:
            op = nodes.source_of(node) if nodes.is_getitem(node) else node
            return Divergence(nodes.op_name(op), nodes.line_of(op), error)
    return None


def _comparable(graph: Graph) -> list[Node]:
    """All results but those that follow from random numbers or from uninitialised memory."""
    undefined: set[Node] = set()
    found = []
    for node in graph.nodes:
        is_empty = "empty" in nodes.op_name(node) and node.op == "call_function"
        if is_empty or support.draws_random_numbers(node) or undefined & {*node.all_input_nodes}:
            undefined.add(node)
        elif node.op == "call_function" and isinstance(nodes.example(node), Tensor):
            found += [node] if node.users and not nodes.is_view(node) else []
    return found


def excess_error(ours: Tensor, eager: Tensor) -> float | None:
    if ours.shape != eager.shape or not eager.numel():
        return None  # bookkeeping results, which eager sizes by the kernel that it picks
    is_exact = not (eager.is_floating_point() or eager.is_complex())
    tolerance = 0 if is_exact else _TOLERANCES[eager.dtype.to_real().itemsize]
    wide = torch.promote_types(eager.dtype, torch.float64)
    scale = float(eager.to(wide).abs().nan_to_num(0, 0, 0).max())
    close = torch.isclose(ours, eager, 0, tolerance * max(scale, 1e-3), equal_nan=True)
    if close.all():
        return None
    return float(
        (ours.to(wide) - eager.to(wide)).abs()[~close].nan_to_num(torch.inf, torch.inf).max()
    )
