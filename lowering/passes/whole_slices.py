"""Removing `x[:, :]`, which stays in a graph with symbolic sizes, and hides patterns from other
passes.
"""

import sys

import torch
from torch.fx import Graph

from dynamo_xla.lowering import nodes


def drop_whole_slices(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        is_whole = tuple(node.args[2:]) == (0, sys.maxsize) and not node.kwargs
        if is_whole and all(user.op != "output" for user in node.users):  # that one is an alias
            node.replace_all_uses_with(nodes.source_of(node))
            graph.erase_node(node)
