"""Matrix multiplication."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.arithmetic import scaled
from dynamo_xla.lowering.ops.common import (
    aten,
    permuted,
)
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast, widen, widened
from dynamo_xla.lowering.registry import lowers

#: The padding label of a dimension that a matmul sums over.
CONTRACTED = "contracted"


@context.building_block
def operand(x: Array) -> Array:
    """Cast a matmul's operand to the type that the target multiplies in."""
    return x


def einsum(equation: str, x: Array, y: Array) -> Array:
    """An einsum that accumulates in at least 32 bits."""
    return jnp.einsum(equation, operand(x), operand(y), preferred_element_type=widened(x.dtype))


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot)
def mm(x: Array, y: Array, out_dtype: Any = None) -> Array:
    return matmul(x, y)


@context.building_block
def matmul(x: Array, y: Array) -> Array:
    batch = tuple(range(x.ndim - 2))
    dimensions = ((x.ndim - 1,), (len(batch),)), (batch, batch)
    return lax.dot_general(operand(x), operand(y), dimensions, None, widened(x.dtype))


@lowers(aten.vdot)
def vdot(x: Array, y: Array) -> Array:
    return matmul(jnp.conj(x), y)


@lowers(aten._int_mm)
def int_mm(x: Array, y: Array) -> Array:
    return lax.dot(x, y, preferred_element_type=np.int32)


@padding_rule(aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def matmul_padding(result: Operand, x: Operand, y: Operand, *_: Any) -> PaddingRule:
    """Zero the padding of both operands along the contraction, as zero times NaN is NaN."""
    labels = result.labels()
    batch = labels[: x.rank - 2] if x.rank > 2 else []
    left = [*labels[: x.rank - 1], CONTRACTED]
    right = [*batch, CONTRACTED, *labels[x.rank - 1 :]]
    return PaddingRule({x: left, y: right}, [labels], reduced=[CONTRACTED])


@lowers(aten._weight_int8pack_mm)
def int8_weight_mm(x: Array, weight: Array, scales: Array) -> Array:
    return matmul(x, permuted(cast(weight, x.dtype), (1, 0))) * widen(scales)


@padding_rule(aten._weight_int8pack_mm)
def int8_weight_mm_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({x: ["row"]}, [["row"]])


def _plus(bias: Array, term: Array, beta: Any, alpha: Any) -> Array:
    term, bias = scaled(term, alpha), cast(bias, term.dtype)
    # With beta 0 the bias is ignored, NaN included.
    if isinstance(beta, jax.Array):
        return term + jnp.where(beta == 0, 0, scaled(bias, beta))
    return term if beta == 0 else term + scaled(bias, beta)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv, runtime=("beta", "alpha"))
def addmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, matmul(x, y), beta, alpha)


@padding_rule(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm_padding(result: Operand, bias: Operand, x: Operand, y: Operand, *_: Any) -> PaddingRule:
    operands = {bias: bias.labels(), **matmul_padding(result, x, y).operands}
    return PaddingRule(operands, [result.labels()], reduced=[CONTRACTED])


@lowers(aten.addbmm, runtime=("beta", "alpha"))
def addbmm(bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, einsum("bij,bjk->ik", x, y), beta, alpha)


@padding_rule(aten.addbmm)
def addbmm_padding(result: Operand, bias: Operand, x: Operand, y: Operand, *_: Any) -> PaddingRule:
    operands = {bias: bias.labels(), x: ["batch", -2, CONTRACTED], y: ["batch", CONTRACTED, -1]}
    return PaddingRule(operands, [result.labels()], reduced=["batch", CONTRACTED])


@lowers(aten._trilinear)
def trilinear(
    first: Array,
    second: Array,
    third: Array,
    first_lacks: Sequence[int],
    second_lacks: Sequence[int],
    third_lacks: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Array:
    factors, expansions = (first, second, third), (first_lacks, second_lacks, third_lacks)
    rank = first.ndim + len(first_lacks)
    terms: list[Any] = []
    for factor, missing in zip(factors, expansions, strict=True):
        terms += [widen(factor), [d for d in range(rank) if d not in missing]]
    return jnp.einsum(*terms, [d for d in range(rank) if d not in summed])


@padding_rule(aten._trilinear)
def trilinear_padding(result: Operand, *arguments: Any) -> PaddingRule:
    factors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    dims = range(factors[0].rank + len(missing[0]))
    operands = {x: [d for d in dims if d not in m] for x, m in zip(factors, missing, strict=True)}
    return PaddingRule(operands, [[d for d in dims if d not in summed]], reduced=summed)


def _refuses_block_scales(node: Node) -> str | None:
    scales = (nodes.argument(node, name) for name in ("scale_a", "scale_b"))
    is_plain = all(
        s.dim() < 2 or s.shape[axis] == 1 for s, axis in zip(scales, (1, 0), strict=True)
    )
    return None if is_plain else "its rule takes one scale for each tensor, row or column"


@lowers(aten._scaled_mm.default, refuses=_refuses_block_scales)
def scaled_mm(
    x: Array,
    y: Array,
    scale_x: Array,
    scale_y: Array,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Array:
    result = float8_matmul(x, y, scale_x, scale_y)
    result = result if bias is None else result + widen(bias)
    is_narrow = context.result_dtype().itemsize == 1
    return result / scale_result if is_narrow and scale_result is not None else result


@padding_rule(aten._scaled_mm.default)
def scaled_mm_padding(result: Operand, x: Operand, y: Operand, *rest: Any) -> PaddingRule:
    operands = {each: each.labels() for each in leaves(rest, Operand)}
    return PaddingRule(
        {**operands, **matmul_padding(result, x, y).operands}, [[-2, -1]], reduced=[CONTRACTED]
    )


@context.building_block
def float8_matmul(x: Array, y: Array, scale_x: Array, scale_y: Array) -> Array:
    return matmul(widen(x), widen(y)) * scale_x * scale_y
