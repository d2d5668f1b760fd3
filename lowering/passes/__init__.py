"""Rewrites for speed and exactness. They match patterns of ops, never a model."""

from torch.fx import Graph

from dynamo_xla.lowering.passes.effects import unwrap_checks
from dynamo_xla.lowering.passes.foreach import unroll_foreach
from dynamo_xla.lowering.passes.grouped_heads import share_repeated_heads
from dynamo_xla.lowering.passes.whole_slices import drop_whole_slices


def normalise(graph: Graph) -> None:
    """Bring a functional ATen graph into the form that the op table expects."""
    unwrap_checks(graph)
    unroll_foreach(graph)
    drop_whole_slices(graph)
    share_repeated_heads(graph)
