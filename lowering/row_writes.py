"""Making a write to a few rows of an input conditional, without touching the other rows.

`select(ok, new, old)` would copy a whole KV cache for each token. Instead the checks run
first, and the write is left out if one has failed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch.fx import Graph, Node

from dynamo_xla.compat import jaxprs
from dynamo_xla.lowering import nodes

aten = torch.ops.aten
_ROW_WRITES = (
    *(aten.index_copy.default, aten.index_put.default, aten.scatter.src),
    *(aten.slice_scatter.default, aten.select_scatter.default),
)


def candidates(graph: Graph, updated: Sequence[int]) -> set[Node]:
    """The ops that make an updated input's new value by writing into its old one."""
    placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    pairs: Any = zip(updated, results, strict=False)  # type: ignore[arg-type]
    return {
        write
        for index, copy in pairs
        if getattr(write := copy.args[-1], "target", None) in _ROW_WRITES
        and nodes.source_of(write) is placeholders[index]
    }


def with_checks_first(
    run: Callable[..., Sequence[Array]], arrays: Sequence[Array], has_checks: Callable[[], bool]
) -> Sequence[Array] | None:
    """Call `run(ok, *arrays)`, whose last result decides `ok`. None if that would be circular."""
    traced = jax.make_jaxpr(run)(np.True_, *arrays)
    ok: Any = np.True_
    if has_checks():
        last_result, reads = jaxprs.only_last_result(traced)
        if reads[0]:
            return None
        ok = last_result(ok, *arrays)[0] == 0
    return jaxprs.as_function(traced)(ok, *arrays)
