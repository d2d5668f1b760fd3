"""Helpers that several op families share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.promotion import cast, for_compute, rounded_operand
from dynamo_xla.lowering.registry import ALL_SCALARS, Function, OpName, lowers

aten, prims = OpName("aten"), OpName("prims")
Refusal = Callable[[Node], str | None]


#: A note on a broadcast array: the array that it was broadcast from.
EXPANDED_FROM = "expanded from"


def pointwise(*ops: Any, refuses: Refusal | None = None) -> Callable[[Function], Function]:
    """Register a broadcasting rule that does its own casts."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def rule(*args: Any, **kwargs: Any) -> Array:
            return cast(function(*args, **kwargs), context.result_dtype())

        lowers(*ops, refuses=refuses, runtime=ALL_SCALARS, pointwise=True)(rule)
        return function

    return register


def elementwise(
    *ops: Any, refuses: Refusal | None = None, rounded: int = 0
) -> Callable[[Function], Function]:
    """Register a rule whose positional operands arrive as arrays of the type to compute in.

    The first `rounded` of them pass through the result's type even if they are scalars.
    """

    def register(function: Function) -> Function:
        @pointwise(*ops, refuses=refuses)
        @functools.wraps(function)
        def promoted(*args: Any, **kwargs: Any) -> Array:
            args = (*map(rounded_operand, args[:rounded]), *args[rounded:])
            operands = (a if a is None or isinstance(a, str) else for_compute(a) for a in args)
            return function(*operands, **kwargs)

        return function

    return register


@context.building_block
def across(function: Callable[..., Array], operands: Sequence[Any]) -> Array:
    """Apply a broadcasting function within a rule that is not pointwise."""
    return function(*operands)


@context.building_block
def reshaped(x: Array, shape: Sequence[int]) -> Array:
    return x.reshape(shape)


@context.building_block
def permuted(x: Array, order: Sequence[int]) -> Array:
    return lax.transpose(x, order)


@context.building_block
def maximum(x: Array, y: Any) -> Array:
    return jnp.maximum(x, y)


@context.building_block
def minimum(x: Array, y: Any) -> Array:
    return jnp.minimum(x, y)


def aten_and_prims(name: str) -> list[Any]:
    in_prims = hasattr(torch.ops.prims, name)
    return [getattr(space, name) for space in (aten, prims)[: 1 + in_prims]]


def refuse_complex(node: Node) -> str | None:
    tensors = nodes.tensors_in(nodes.example(node.all_input_nodes))
    return "its rule takes no complex numbers" if any(t.is_complex() for t in tensors) else None


def unless_valid(is_valid: Callable[..., Any], *names: str) -> Refusal:
    """Make a `refuses=` test for arguments that tracing lets through.

    Eager then runs the op, and raises.
    """

    def refusal(node: Node) -> str | None:
        is_ok = is_valid(*(nodes.argument(node, name) for name in names))
        return None if is_ok else "eager does not accept its arguments"

    return refusal


def wrap_dim(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def reduction_axes(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Normalise a reduction's `dim` argument. None or an empty list means all axes."""
    if rank == 0:
        return ()
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(d % rank for d in dims)) if dims else tuple(range(rank))


def accepts_0d(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a shape-preserving op along a dimension take a 0-d tensor as 1-d, as torch does."""

    @functools.wraps(function)
    def rule(x: Array, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        return jax.tree.map(lambda y: y.reshape(()), function(x[None], *args, **kwargs))

    return rule


def along(vector: Any, axis: int, rank: int) -> Any:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([vector.size if d == axis % rank else 1 for d in range(rank)])


def per_dim(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else values
    return tuple(values) * count if len(values) == 1 else tuple(values)


def checked_index(
    index: Any, size: Any, error: type[Exception], what: str = "index", *, wraps: bool = False
) -> Array:
    """Raise as eager does for an index out of range; XLA alone would clamp it."""
    index = jnp.asarray(index).astype(np.int64)
    ok = (index >= (-size if wraps else 0)) & (index < size)
    bound = "" if isinstance(size, Array) else f" for size {size}"
    context.check(ok, error, f"{what} {{}} is out of bounds{bound}", index)
    return jnp.where(ok, jnp.where(index < 0, index + size, index) if wraps else index, 0)


def input_gradient(linear: Callable[[Array], Array], shape: Sequence[int], grad: Array) -> Array:
    """The backward pass of an op that is linear in its input."""
    y, pull_back = jax.vjp(linear, jnp.zeros(shape, grad.dtype))
    return pull_back(jnp.broadcast_to(grad, y.shape))[0]


def where_wanted(mask: Sequence[bool], *gradients: Callable[[], Array]) -> list[Array | None]:
    return [compute() if wanted else None for wanted, compute in zip(mask, gradients, strict=True)]


_library = torch.library.Library("dynamo_xla", "FRAGMENT")


def traced_op(schema: str, fake: Callable[..., Any]) -> Any:
    """Define an op of our own that exists only in graphs, and so has no eager kernel."""
    name = _library.define(schema)
    torch.library.register_fake(f"dynamo_xla::{name}", fake, lib=_library)
    return getattr(torch.ops.dynamo_xla, name).default
