"""Making, filling, copying and converting tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.common import aten, pointwise, prims
from dynamo_xla.lowering.promotion import cast, is_exact, widened
from dynamo_xla.lowering.registry import lowers


def filled(value: Any) -> Array:
    return jnp.broadcast_to(cast(value, context.result_dtype()), context.result_shape())


@lowers(
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided, prims.empty, prims.empty_permuted),
    *(prims.empty_strided, aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero),
    aten._efficientzerotensor,
)
def zeros(*args: Any, **options: Any) -> Array:
    return filled(0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(*args: Any, **options: Any) -> Array:
    return filled(1)


@lowers(
    *(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor),
    *(prims.full, prims.full_like, prims.fill, prims.scalar_tensor),
    runtime=("fill_value", "value", "s"),
)
def full(*args: Any, **options: Any) -> Array:
    return filled(args[-1])


@lowers(aten.arange, runtime=("start", "end"))
def arange(*bounds: Any, **options: Any) -> Array:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    exact = np.int64 if is_exact(context.result_dtype()) else np.float64
    return cast(start, exact) + cast(step, exact) * lax.iota(exact, context.result_shape()[0])


@lowers(prims.iota)
def iota(length: int, *, start: int, step: int, **options: Any) -> Array:
    return arange(start, None, step)


@lowers(aten.linspace)
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Array:
    dtype = context.result_dtype()
    exact = np.float64 if is_exact(dtype) else widened(dtype)
    start, end = (cast(cast(bound, dtype), exact) for bound in (start, end))
    if steps == 1:
        return start[None]
    index = np.arange(steps)
    step = (end - start) / lax.optimization_barrier(cast(steps - 1, exact))
    from_start, from_end = cast(jnp.asarray(index), exact), cast(jnp.asarray(index[::-1]), exact)
    return jnp.where(index < steps // 2, start + step * from_start, end - step * from_end)


@lowers(aten.eye)
def eye(*sizes: int, **options: Any) -> Array:
    rows, columns = context.result_shape()
    return jnp.eye(rows, columns, dtype=np.bool_)


def _changes_device(node: Node) -> str | None:
    devices = {t.device for t in nodes.tensors_in(nodes.example([node, *node.all_input_nodes]))}
    return "it copies between devices" if len(devices) > 1 else None


@pointwise(aten._to_copy, prims.convert_element_type, refuses=_changes_device)
def to_copy(x: Array, dtype: torch.dtype | None = None, **options: Any) -> Array:
    return x


@lowers(aten.clone, aten.lift_fresh_copy, aten.alias_copy, aten.detach_copy, prims.clone)
def clone(x: Array, **options: Any) -> Array:
    return x


@lowers(aten.copy, refuses=_changes_device, runtime=("src",))
def copy(target: Array, source: Any, non_blocking: bool = False) -> Array:
    if isinstance(source, jax.Array) and source.shape == target.shape:
        return source
    source = cast(source, target.dtype)
    extra = max(source.ndim - target.ndim, 0)
    return jnp.broadcast_to(source.reshape(source.shape[extra:]), target.shape)


@lowers(aten.tril)
def tril(x: Array, diagonal: int = 0) -> Array:
    return jnp.tril(x, diagonal)


@lowers(aten.triu)
def triu(x: Array, diagonal: int = 0) -> Array:
    return jnp.triu(x, diagonal)


@lowers(aten.tril_indices)
def tril_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.tril_indices(rows, offset, columns)))


@lowers(aten.triu_indices)
def triu_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.triu_indices(rows, offset, columns)))
