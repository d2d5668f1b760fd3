"""Editing one of Dynamo's graphs before AOTAutograd traces it."""

from collections.abc import Callable

from torch.fx import GraphModule, Node


def rewrite_calls(module: GraphModule, rewrite: Callable[[Node], bool]) -> None:
    """In subgraphs too, such as a checkpointed block's. `rewrite` says if it changed the node."""
    for part in module.modules():
        if isinstance(part, GraphModule) and sum(map(rewrite, part.graph.nodes)):
            part.recompile()
