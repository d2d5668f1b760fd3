"""Running all or part of a program that JAX has traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend
from jax._src.interpreters import partial_eval as _partial_eval


def as_function(traced: Any) -> Callable[..., list[jax.Array]]:
    return jax.extend.core.jaxpr_as_fun(traced)


def only_last_result(traced: Any) -> tuple[Callable[..., jax.Array], list[bool]]:
    """A function of the same arguments that computes nothing else, and which ones it reads."""
    wanted = [False] * (len(traced.out_avals) - 1) + [True]
    part, reads = _partial_eval.dce_jaxpr(traced.jaxpr, wanted)
    run = as_function(jax.extend.core.ClosedJaxpr(part, traced.consts))
    return lambda *args: run(*(x for x, read in zip(args, reads, strict=True) if read))[0], reads
