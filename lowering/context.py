"""What a rule may ask while it runs: its result's type, a random key, a data check."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.fx import Graph, Node

from dynamo_xla.compat import node_meta
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.lowering import symbolic
from dynamo_xla.lowering.nodes import tensors_in
from dynamo_xla.lowering.registry import Function
from dynamo_xla.lowering.target import Target

#: A note on the result of a write that has heeded `write_condition()`.
CONDITIONAL = "conditional"
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15
#: Among more values than this, the offending one is looked for only if there is one.
_WORTH_A_BRANCH = 1 << 14


@dataclass(frozen=True)
class Check:
    """An error that eager raises for some data. `{}` in the message is the offending value."""

    error: str
    message: str
    node: int  # position in the top-level graph


@dataclass
class Trace:
    """The state of one graph's lowering."""

    graph: Graph
    target: Target
    #: Whether XLA will split the program over a mesh.
    partitioned: bool = False
    #: The seed of each random op of the top-level graph.
    seeds: dict[Node, Array] = field(default_factory=dict)
    #: Writes that take effect only if their condition holds; see `row_writes.py`.
    conditions: dict[Node, Array] = field(default_factory=dict)
    #: Whether the program goes into a bundle, where a library's own calls would not last.
    exported: bool = False
    #: Values of symbolic sizes, by sympy expression.
    sizes: dict[Any, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    #: `[code, value]` of the first failed check so far; code 0 means none.
    failure: Array | None = None
    node: Node = None  # type: ignore[assignment]
    values: dict[Node, Any] = field(default_factory=dict)
    position: int = 0
    #: The seed of the top-level op being lowered, and how many draws it has made so far.
    seed: Array | None = None
    draw: int = 0
    #: Facts about arrays, by `id`. Each entry holds its array, which keeps the id unique.
    notes: dict[tuple[Hashable, int], tuple[Any, Any]] = field(default_factory=dict)
    #: While a padded op draws random numbers: where eager has each element of its result.
    true_positions: Array | None = None
    #: While a padded op writes by index: which of its indices are not padding.
    true_indices: Array | None = None
    #: While a padded op is lowered: the `padding.sizes.Axis` tuple of an argument, by position.
    axes_of: Callable[[int], Any] | None = None


_current: ContextVar[Trace] = ContextVar("dynamo_xla_trace")
current = _current.get


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


def building_block(portable: Function) -> Function:
    """Mark a function that rules share, and that a target may replace with a form of its own."""

    @functools.wraps(portable)
    def block(*args: Any, **kwargs: Any) -> Any:
        return current().target.replacements.get(block, portable)(*args, **kwargs)

    return typing.cast(Function, block)


def portable_form(block: Function) -> Function:
    """The portable function behind a building block, for a target to fall back on."""
    return inspect.unwrap(block)


def result_example(index: int = 0) -> torch.Tensor:
    return tensors_in(current().node.meta[node_meta.EXAMPLE])[index]


def result_dtype(index: int = 0) -> np.dtype:
    """The dtype that eager gives the op's result."""
    return TO_NUMPY[result_example(index).dtype]


def result_shape(index: int = 0) -> tuple[Any, ...]:
    sizes = current().sizes
    return tuple(symbolic.size_value(size, sizes) for size in result_example(index).shape)


def result_is_used(index: int) -> bool:
    return any(user.op == "output" or user.args[1] == index for user in current().node.users)


def note(array: Any, kind: Hashable, fact: Any = True) -> None:
    current().notes[kind, id(array)] = array, fact


def noted(array: Any, kind: Hashable) -> Any:
    return current().notes.get((kind, id(array)), (None, None))[1]


def write_condition() -> Array | None:
    """If not None, the current op must write only where this holds, and note `CONDITIONAL`."""
    return current().conditions.get(current().node)


def check(ok: Array, error: type[Exception], message: str, values: Array | None = None) -> None:
    """Make the call raise `error` unless `ok` holds everywhere."""
    if ok.size == 0:
        return
    trace = current()
    trace.checks.append(Check(error.__name__, message, trace.position))
    code = jnp.int64(len(trace.checks))

    def failure() -> Array:
        if values is None:
            return jnp.stack([code, jnp.int64(0)])
        culprit = jnp.max(jnp.where(ok, np.iinfo(np.int64).min, values.astype(np.int64)))
        return jnp.stack([code, culprit])

    if values is not None and isinstance(ok.size, int) and ok.size > _WORTH_A_BRANCH:
        merge_failure(jax.lax.cond(jnp.all(ok), lambda: jnp.zeros(2, np.int64), failure))
    else:
        merge_failure(jnp.where(jnp.all(ok), 0, failure()))


def merge_failure(failure: Array) -> None:
    trace = current()
    earlier = trace.failure
    trace.failure = failure if earlier is None else jnp.where(earlier[0] != 0, earlier, failure)


def mixed_seed(seed: Array, salt: Any) -> Array:
    """A seed unrelated to `seed` and to that of any other salt (SplitMix64's finaliser)."""
    state = seed.astype(np.uint64) + jnp.uint64(salt) * np.uint64(_GOLDEN_RATIO_64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def next_seed() -> Array:
    trace = current()
    assert trace.seed is not None, "a rule draws random numbers but its op is not tagged as seeded"
    trace.draw += 1
    return mixed_seed(trace.seed, trace.draw)


def next_key() -> Array:
    words = jax.lax.bitcast_convert_type(next_seed(), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
