"""Making, filling, copying and converting tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.arithmetic import true_divide
from dynamo_xla.lowering.ops.common import (
    aten,
    pointwise,
    prims,
)
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    FREE,
    ORDERED,
    Operand,
    PaddingRule,
    broadcasting,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, is_exact, widened
from dynamo_xla.lowering.registry import lowers

Size = Sequence[int]


def filled(value: Any) -> Array:
    return jnp.broadcast_to(cast(value, context.result_dtype()), context.result_shape())


@lowers(aten.zeros, aten._efficientzerotensor, aten.empty, prims.empty)
def zeros(size: Size, **options: Any) -> Array:
    return filled(0)


@lowers(aten.zeros_like, aten.zero, aten.empty_like)
def zeros_like(x: Array, **options: Any) -> Array:
    return filled(0)


@lowers(aten.new_zeros, aten.new_empty, aten.new_empty_strided)
def new_zeros(x: Array, size: Size, stride: Size = (), **options: Any) -> Array:
    return filled(0)


@lowers(aten.empty_strided, aten.empty_permuted, prims.empty_strided, prims.empty_permuted)
def empty_with_layout(size: Size, strides_or_order: Size, **options: Any) -> Array:
    return filled(0)


@lowers(aten.ones)
def ones(size: Size, **options: Any) -> Array:
    return filled(1)


@lowers(aten.ones_like, aten.new_ones)
def ones_like(x: Array, size: Size = (), **options: Any) -> Array:
    return filled(1)


@lowers(aten.full, prims.full, runtime=("fill_value",))
def full(size: Size, fill_value: Any, **options: Any) -> Array:
    return filled(fill_value)


@lowers(aten.full_like, aten.fill, prims.full_like, prims.fill, runtime=("fill_value", "value"))
def full_like(x: Array, fill_value: Any, **options: Any) -> Array:
    return filled(fill_value)


@lowers(aten.new_full, runtime=("fill_value",))
def new_full(x: Array, size: Size, fill_value: Any, **options: Any) -> Array:
    return filled(fill_value)


@lowers(aten.scalar_tensor, prims.scalar_tensor, runtime=("s",))
def scalar_tensor(value: Any, **options: Any) -> Array:
    return filled(value)


padding_rule(aten.zeros_like, aten.zero, aten.empty_like, aten.ones_like)(broadcasting)
padding_rule(aten.full_like, aten.fill, prims.full_like, prims.fill)(broadcasting)
padding_rule(aten.scalar_tensor, prims.scalar_tensor)(broadcasting)


@lowers(aten.arange.start, aten.arange.start_step, runtime=("start", "end"))
def arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Array:
    exact = np.int64 if is_exact(context.result_dtype()) else np.float64
    return cast(start, exact) + cast(step, exact) * lax.iota(exact, context.result_shape()[0])


@lowers(aten.arange.default, runtime=("end",))
def arange_from_zero(end: Any, **options: Any) -> Array:
    return arange(0, end)


@padding_rule(
    *(aten.zeros, aten._efficientzerotensor, aten.empty, prims.empty, aten.ones, aten.full),
    *(aten.empty_strided, aten.empty_permuted, prims.empty_strided, prims.empty_permuted),
    *(aten.new_zeros, aten.new_empty, aten.new_empty_strided, aten.new_ones, aten.new_full),
    *(prims.full, aten.arange),
)
def creation_padding(result: Operand, *arguments: Any) -> PaddingRule:
    """Make the result at the bucket's size.

    Tensor arguments give only a dtype, and lists are sizes.
    """
    operands = {x: [FREE] * x.rank for x in leaves(arguments, Operand)}
    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return PaddingRule(operands, [result.labels()], shapes=lists)


@lowers(prims.iota)
def iota(length: int, *, start: int, step: int, **options: Any) -> Array:
    return arange(start, None, step)


@padding_rule(prims.iota)
def iota_padding(result: Operand, length: Any, start: Any, step: Any, *_: Any) -> PaddingRule:
    return PaddingRule({}, [result.labels()], shapes=length, values=[start, step])


@lowers(aten.linspace)
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Array:
    dtype = context.result_dtype()
    exact = np.float64 if is_exact(dtype) else widened(dtype)
    start, end = (cast(cast(bound, dtype), exact) for bound in (start, end))
    if steps == 1:
        return start[None]
    index = np.arange(steps)
    step = true_divide(end - start, cast(steps - 1, exact))
    from_start, from_end = cast(jnp.asarray(index), exact), cast(jnp.asarray(index[::-1]), exact)
    return jnp.where(index < steps // 2, start + step * from_start, end - step * from_end)


@padding_rule(aten.linspace.default)
def linspace_padding(result: Operand, start: Any, end: Any, *_: Any) -> PaddingRule:
    return PaddingRule({}, [[EXACT]], values=[start, end])


@lowers(aten.eye)
def eye(rows: int, columns: int | None = None, **options: Any) -> Array:
    return jnp.eye(rows, columns, dtype=np.bool_)


@padding_rule(aten.eye)
def eye_padding(result: Operand, *arguments: Any) -> PaddingRule:
    return PaddingRule({}, [result.labels()], shapes=arguments)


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


padding_rule(
    aten.clone, aten.lift_fresh_copy, aten.alias_copy, aten.detach_copy, prims.clone, aten.copy
)(broadcasting)


def _above_diagonal(x: Array) -> Array:
    """Each element's column less its row."""
    rows, columns = (lax.broadcasted_iota(np.int64, x.shape[-2:], axis) for axis in (0, 1))
    return columns - rows


@lowers(aten.tril, runtime=("diagonal",))
def tril(x: Array, diagonal: Any = 0) -> Array:
    return jnp.where(_above_diagonal(x) <= diagonal, x, jnp.zeros((), x.dtype))


@lowers(aten.triu, runtime=("diagonal",))
def triu(x: Array, diagonal: Any = 0) -> Array:
    return jnp.where(_above_diagonal(x) >= diagonal, x, jnp.zeros((), x.dtype))


@padding_rule(aten.tril, aten.triu)
def triangle_padding(result: Operand, x: Operand, diagonal: Any) -> PaddingRule:
    labels = x.labels([-2, -1], ORDERED)
    return PaddingRule({x: labels}, [labels], values=diagonal)


@lowers(aten.tril_indices)
def tril_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.tril_indices(rows, offset, columns)))


@lowers(aten.triu_indices)
def triu_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Array:
    return jnp.asarray(np.stack(np.triu_indices(rows, offset, columns)))
