"""Making a write to a few rows of an input conditional, without touching the other rows.

`select(ok, new, old)` would copy a whole key-value cache for each token. Instead the checks run
first, and the write is left out if one has failed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
import torch
from jax import Array
from torch.fx import Graph, Node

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
    jaxpr, ok = traced.jaxpr, np.True_
    if has_checks():
        needed, equations = set(_variables(jaxpr.outvars[-1:])), []
        for equation in reversed(jaxpr.eqns):
            if needed.intersection(equation.outvars):
                equations.append(equation)
                needed.update(_variables(equation.invars))
        if jaxpr.invars[0] in needed:
            return None
        checks = jaxpr.replace(eqns=equations[::-1], outvars=jaxpr.outvars[-1:])
        ok = jax.core.eval_jaxpr(checks, traced.consts, ok, *arrays)[0][0] == 0
    return jax.core.eval_jaxpr(jaxpr, traced.consts, ok, *arrays)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, jax.extend.core.Var)]
