"""From a functional ATen graph, whatever has traced it, to a callable that runs on XLA."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch.fx import GraphModule

from dynamo_xla.compat import dynamo, modes
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.frontend import select_placement
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph import freezing
from dynamo_xla.graph.bucketing import BucketSizes
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.freezing import Boxed
from dynamo_xla.graph.history import History
from dynamo_xla.graph.partition import Piece, partition
from dynamo_xla.graph.segment import Segment
from dynamo_xla.lowering.passes import normalise


class Origin(NamedTuple):
    """Where a graph comes from, for reports and limits."""

    history: History
    name: str
    cause: Cause = Cause.END
    ended_by: FallbackReason | None = None
    #: Tells this part of the function from its others, across Dynamo's recompiles.
    place: Hashable = None
    failed_guard: str | None = None


def compile_aten(module: GraphModule, options: Options, origin: Origin) -> tuple[Boxed, bool]:
    """Partition the graph into segments. Returns what runs it, and whether any op falls back."""
    numbers = itertools.count()

    def make_segment(piece: Piece, ended_by: FallbackReason | None) -> Segment:
        ended_by = ended_by or origin.ended_by
        placement = select_placement.placement_for(piece.graph, options)
        return Segment(
            *piece,
            placement=placement,
            history=origin.history,
            name=origin.name,
            cause=ended_by.cause if ended_by else origin.cause,
            ended_by=ended_by,
            place=(origin.place, next(numbers)),
            failed_guard=origin.failed_guard,
            bucket_sizes=BucketSizes.parse(options.buckets) if placement.may_pad else None,
        )

    normalise(module.graph)
    refuses = select_placement.placement_for(module.graph, options).target.refuses
    parts = partition(
        module.graph, make_segment, guarded=origin.cause is not Cause.BACKWARD, refuses=refuses
    )
    if parts.fallbacks and options.full_graph:
        return dynamo.boxed_function(
            functools.partial(refuse, parts.fallbacks[0], origin.name)
        ), True
    run = dynamo.boxed_function(_outside_modes(dynamo.boxed(module, parts.host)))
    return run, bool(parts.fallbacks)


def frozen_if_asked(
    module: GraphModule, options: Options, compile_graph: Callable[[GraphModule], Boxed]
) -> Boxed:
    """Compile an inference graph, with its weights folded first under option `freeze`."""
    if not options.freeze:
        return compile_graph(module)
    return freezing.compile_frozen(module, compile_graph)


def _outside_modes(run: Boxed) -> Boxed:
    """Run a graph with dispatch modes off, so that eager mode leaves its fallbacks alone."""

    def run_graph(args: list[Any]) -> Any:
        if not modes.has_dispatch_modes():
            return run(args)
        with modes.no_dispatch_modes():
            return run(args)

    return run_graph


def refuse(fallback: FallbackReason, name: str, args: list[Any]) -> None:
    """Raise `GraphBreakError`.

    It runs at the call, where Dynamo does not wrap it in an error of its own.
    """
    raise GraphBreakError(fallback.message(name))
