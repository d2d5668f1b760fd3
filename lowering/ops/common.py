"""Helpers that several op families share."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.passes import channels_last
from dynamo_xla.lowering.promotion import cast, for_compute
from dynamo_xla.lowering.registry import ALL_SCALARS, Function, lowers

aten = torch.ops.aten
prims = torch.ops.prims
Refusal = Callable[[Node], str | None]


def pointwise(*ops: Any, refuses: Refusal | None = None) -> Callable[[Function], Function]:
    """Register a broadcasting rule that does its own casts."""

    def register(function: Function) -> Function:
        def rule(*args: Any, **kwargs: Any) -> Array:
            dtype = context.result_dtype()
            return channels_last.pointwise(lambda *xs: cast(function(*xs, **kwargs), dtype), args)

        lowers(*ops, refuses=refuses, runtime=ALL_SCALARS)(rule)
        return function

    return register


def elementwise(*ops: Any, refuses: Refusal | None = None) -> Callable[[Function], Function]:
    """Register a rule whose positional operands arrive as arrays of the type to compute in."""

    def register(function: Function) -> Function:
        @pointwise(*ops, refuses=refuses)
        def promoted(*args: Any, **kwargs: Any) -> Array:
            operands = (a if a is None or isinstance(a, str) else for_compute(a) for a in args)
            return function(*operands, **kwargs)

        return function

    return register


def larger(x: Array, y: Any) -> Array:
    """A maximum that keeps NaN. XLA:CPU's own loses it when it is fused into a large reduction."""
    return jnp.where((x > y) | (x != x), x, y)


def smaller(x: Array, y: Any) -> Array:
    return jnp.where((x < y) | (x != x), x, y)


def aten_and_prims(name: str) -> list[Any]:
    return [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]


def refuse_complex(node: Node) -> str | None:
    tensors = nodes.tensors_in(nodes.example(node.all_input_nodes))
    return "its rule takes no complex numbers" if any(t.is_complex() for t in tensors) else None


def wrap_dim(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def reduction_axes(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """No dimensions means all of them."""
    if rank == 0:
        return ()
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(d % rank for d in dims)) if dims else tuple(range(rank))


def accepts_0d(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a shape-preserving op along a dimension: torch lets a 0-d tensor act as 1-d."""

    @functools.wraps(function)
    def rule(x: Array, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        return jax.tree.map(lambda y: y.reshape(()), function(x[None], *args, **kwargs))

    return rule


def along(vector: Any, axis: int, rank: int) -> Any:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([-1 if d == axis % rank else 1 for d in range(rank)])


def per_dim(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else values
    return tuple(values) * count if len(values) == 1 else tuple(values)


def checked_index(
    index: Any, size: Any, error: type[Exception], what: str = "index", *, wraps: bool = False
) -> Array:
    """Raise as eager does for an index out of range; XLA alone would clamp it."""
    index = jnp.asarray(index).astype(np.int64)
    ok = (index >= (-size if wraps else 0)) & (index < size)
    context.check(ok, error, f"{what} {{}} is out of bounds for size {size}", index)
    return jnp.where(ok, jnp.where(index < 0, index + size, index) if wraps else index, 0)


def window_shifts(
    x: Array, fill: Any, sizes: Any, strides: Any, padding: Any, dilation: Any
) -> Iterator[Array]:
    """For each place in a sliding window, the element there at every position of the window."""
    x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(low, high, 0) for low, high in padding])
    for place in itertools.product(*map(range, sizes)):
        starts = [p * d for p, d in zip(place, dilation, strict=True)]
        columns = zip(x.shape, sizes, place, dilation, strict=True)
        yield jax.lax.slice(x, starts, [n - (k - 1 - p) * d for n, k, p, d in columns], strides)


def input_gradient(linear: Callable[[Array], Array], shape: Sequence[int], grad: Array) -> Array:
    """The backward pass of an op that is linear in its input."""
    y, pull_back = jax.vjp(linear, jnp.zeros(shape, grad.dtype))
    return pull_back(jnp.broadcast_to(grad, y.shape))[0]


def where_wanted(mask: Sequence[bool], *gradients: Callable[[], Array]) -> list[Array | None]:
    return [compute() if wanted else None for wanted, compute in zip(mask, gradients, strict=True)]
