"""torch.distributed's collectives as XLA's own, once the processes have been joined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import Mesh
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.registry import lowers

AXIS = "rank"


@dataclass(frozen=True)
class World:
    #: One device per process, in rank order.
    mesh: Mesh
    group_name: str


world: World | None = None

_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda x: lax.psum(x, AXIS),
    "avg": lambda x: lax.pmean(x, AXIS),
    "max": lambda x: lax.pmax(x, AXIS),
    "min": lambda x: lax.pmin(x, AXIS),
    "product": lambda x: jnp.prod(lax.all_gather(x, AXIS), 0),
}


def is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "_c10d_functional"


def _refuses(node: Node) -> str | None:
    if world is None:
        return "collectives run in XLA only after dynamo_xla.init_distributed()"
    arguments = nodes.named_arguments(node)
    if arguments["group_name"] != world.group_name:
        return "only collectives of the default process group run in XLA"
    known = arguments.get("reduce_op", "sum") in _REDUCTIONS
    return None if known else f"XLA has no {arguments['reduce_op']} reduction"


def _refuses_wait(node: Node) -> str | None:
    awaited = nodes.view_root(nodes.source_of(node))
    lowered = is_collective(awaited) and awaited.target in _LOWERED
    return _refuses(awaited) if lowered else "its collective runs in torch"


# `config` tunes torch's own communication library, and has no bearing on a result.
def all_reduce(x: Array, reduce_op: str, group_name: str, config: Any = None) -> Array:
    return _REDUCTIONS[reduce_op](x)


def all_gather(x: Array, group_size: int, group_name: str, config: Any = None) -> Array:
    return lax.all_gather(jnp.atleast_1d(x), AXIS, tiled=True)


def reduce_scatter(
    x: Array, reduce_op: str, group_size: int, group_name: str, config: Any = None
) -> Array:
    if reduce_op == "sum":
        return lax.psum_scatter(x, AXIS, tiled=True)
    rows = x.shape[0] // group_size
    return lax.dynamic_slice_in_dim(_REDUCTIONS[reduce_op](x), lax.axis_index(AXIS) * rows, rows)


def broadcast(x: Array, source: int, group_name: str) -> Array:
    return lax.all_gather(x, AXIS)[source]


def agreed_failure(failure: Array) -> Array:
    """Share a failed check among all ranks.

    Bad data on one rank fails the call on all, or their weights would drift apart.
    """
    if not any(map(is_collective, context.current().graph.nodes)):
        return failure
    failures = lax.all_gather(failure, AXIS)
    return failures[jnp.argmax(failures[:, 0] != np.int64(0))]


_LOWERED: dict[Any, Callable[..., Array]] = {}
if torch.distributed.is_available():
    _ops = torch.ops._c10d_functional
    _LOWERED = {
        _ops.all_reduce.default: all_reduce,
        _ops.all_gather_into_tensor.default: all_gather,
        _ops.reduce_scatter_tensor.default: reduce_scatter,
        _ops.broadcast.default: broadcast,
    }
    for _op, _rule in _LOWERED.items():
        lowers(_op, refuses=_refuses)(_rule)
    lowers(_ops.wait_tensor.default, refuses=_refuses_wait)(lambda x: x)
