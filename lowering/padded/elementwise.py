"""Ops that keep all positions apart: pointwise ones, those that make tensors, random ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import along, aten, prims
from dynamo_xla.lowering.padded import sizes
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    FREE,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    broadcasting,
    leaves,
    treats,
)
from dynamo_xla.lowering.promotion import cast

treats(
    *(aten.alias, aten.detach, aten.lift_fresh, prims.view_of, aten.clone, aten.lift_fresh_copy),
    *(aten.alias_copy, aten.detach_copy, prims.clone, aten.copy, aten.native_dropout_backward),
    *(aten._conj, aten._conj_copy, aten._conj_physical, prims.conj, prims.real, prims.imag),
    *(aten._neg_view, aten._neg_view_copy, aten.complex, aten.polar, aten.polygamma),
    *(aten.round.default, aten.round.decimals, prims.round, aten.frexp.Tensor, prims.frexp),
    *(aten.zeros_like, aten.zero, aten.empty_like, aten.ones_like, aten.full_like, aten.fill),
    *(prims.full_like, prims.fill, aten.scalar_tensor, prims.scalar_tensor),
)(broadcasting)


@treats(aten.expand, aten.expand_copy)
def expand(result: Operand, x: Operand, shape: Any, implicit: bool) -> Treatment:
    return broadcasting(result, x, shapes=shape)


@treats(
    *(aten.zeros, aten._efficientzerotensor, aten.empty, prims.empty, aten.ones, aten.full),
    *(aten.empty_strided, aten.empty_permuted, prims.empty_strided, prims.empty_permuted),
    *(aten.new_zeros, aten.new_empty, aten.new_empty_strided, aten.new_ones, aten.new_full),
    *(prims.full, aten.arange, aten._assert_tensor_metadata),
)
def made(result: Operand, *arguments: Any) -> Treatment:
    """These take only a dtype from a tensor, and their lists are sizes and strides."""
    operands = {x: [FREE] * x.rank for x in leaves(arguments, Operand)}
    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return Treatment(operands, [result.labels()], shapes=lists)


@treats(aten.eye)
def eye(result: Operand, *arguments: Any) -> Treatment:
    return Treatment({}, [result.labels()], shapes=arguments)


@treats(prims.iota)
def iota(result: Operand, length: Any, start: Any, step: Any, *_: Any) -> Treatment:
    return Treatment({}, [result.labels()], shapes=length, values=[start, step])


@treats(aten.linspace.default)
def linspace(result: Operand, start: Any, end: Any, *_: Any) -> Treatment:
    return Treatment({}, [[EXACT]], values=[start, end])


@treats(aten.tril, aten.triu)
def triangle(result: Operand, x: Operand, diagonal: Any) -> Treatment:
    labels = x.labels([-2, -1], ORDERED)
    return Treatment({x: labels}, [labels], values=diagonal)


@treats(aten.isin)
def isin(result: Operand, elements: Any, pool: Any, *_: Any) -> Treatment:
    operands = {x: x.labels() for x in leaves(elements, Operand)}
    operands |= {x: [FREE] * x.rank for x in leaves(pool, Operand)}
    return Treatment(operands, [result.labels()], checked=leaves(pool, Operand))


@treats(
    *(aten.rand, aten.rand_like, aten.uniform, aten.randn, aten.randn_like, aten.normal),
    *(aten.normal_functional, aten.log_normal, aten.exponential, aten.cauchy, aten.geometric),
    *(aten.randint, aten.randint_like, aten.random, aten.bernoulli, aten.native_dropout),
    aten.rrelu_with_noise_functional,
)
def drawn(result: Operand, *arguments: Any) -> Treatment:
    """Each element draws by its true position, so a seed gives the same in every bucket."""

    def lower(op: Lowering) -> Any:
        trace, axes = context.current(), op.result_axes
        dtype = np.uint32 if np.prod(context.result_shape()) < 2**32 else np.uint64
        flat = jnp.zeros((), dtype)
        for dim, axis in enumerate(axes):
            if axis:
                flat *= cast(sizes.product(axis).true, dtype)
                flat += along(sizes.true_positions(axis).astype(dtype), dim, len(axes))
        trace.true_positions = flat
        try:
            return op.plain()
        finally:
            trace.true_positions = None

    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return broadcasting(result, *arguments, shapes=lists, lower=lower)
