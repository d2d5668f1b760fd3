"""Workarounds that act while a program is compiled, and so protect stored bundles too."""

import math
import re
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.modules import ops_in, ops_named
from dynamo_xla.lowering.targets.cpu.target import (
    CPU,
    REORDERING,
    SKIPPED_PASSES,
    UNFUSED_MATMULS,
    YNNPACK_FUSIONS,
)
from dynamo_xla.lowering.workaround import is_needed, workaround

_YNNPACK_CALL = re.compile(r"calls=(%[\w.-]+).*__ynn_fusion")
_RANK_SEVEN_UP = re.compile(r"\w\[(?:\d+,){6}")
_BYTE_ARITHMETIC = re.compile(r"= [su]8\[\S* (?:add|subtract|multiply|negate|abs|convert)\(")
_MOVES = {"concatenate", "pad", "select", "dynamic_update_slice", "broadcast_in_dim", "scatter"}


def _ynnpack_fusions(hlo: str) -> Iterator[str]:
    called = set(_YNNPACK_CALL.findall(hlo))
    return (body for body in hlo.split("\n\n") if body.lstrip().partition(" ")[0] in called)


@workaround(report="jax-ml/jax#39257", fixed_in=(0, 11, 2))
def no_ynnpack_at_high_rank(hlo: str) -> dict[str, Any] | None:
    """Turn YNNPACK off if a fusion has rank 7 or 8, on which its kernels crash or hang."""
    return {YNNPACK_FUSIONS: ""} if any(map(_RANK_SEVEN_UP.search, _ynnpack_fusions(hlo))) else None


@workaround(report="jax-ml/jax#39103", fixed_in=(0, 11, 2))
def matmul_apart_from_reduction(hlo: str) -> dict[str, Any] | None:
    """Stop YNNPACK's reduction fusions if one holds a matmul.

    The end of a long result would be wrong.
    """
    is_fused = any(" dot(" in body and " reduce" in body for body in _ynnpack_fusions(hlo))
    return {YNNPACK_FUSIONS: UNFUSED_MATMULS} if is_fused else None


@workaround(fixed_in=(0, 12, 2))
def bytes_that_wrap_around(hlo: str) -> dict[str, Any] | None:
    """Stop YNNPACK's reduction fusions if one holds 8-bit arithmetic, which would saturate."""
    is_fused = any(map(_BYTE_ARITHMETIC.search, _ynnpack_fusions(hlo)))
    return {YNNPACK_FUSIONS: UNFUSED_MATMULS} if is_fused else None


@workaround(fixed_in=(0, 12, 2))
def copies_around_small_loops(hlo: str) -> dict[str, Any] | None:
    """Turn region analysis off if a small loop became one kernel, which can read after others
    overwrite.
    """
    return {REORDERING: False} if "xla_cpu_small_call" in hlo else None


@workaround(fixed_in=(0, 12, 1))
def loops_with_barriers_stay_loops(module: ir.Module) -> dict[str, Any] | None:
    """Disable small-while-loop-hoisting for loops with an optimization barrier, which fail to
    compile.
    """
    functions, called = ir.SymbolTable(module.operation), set[str]()
    pending = ops_named(module.operation, "stablehlo.while")
    while pending:
        body = pending.pop()
        if ops_named(body, "stablehlo.optimization_barrier"):
            return {
                SKIPPED_PASSES: f"{CPU.exact_options[SKIPPED_PASSES]},small-while-loop-hoisting"
            }
        calls = ops_named(body, "func.call")
        names = {ir.FlatSymbolRefAttr(call.attributes["callee"]).value for call in calls}
        pending += (functions[name].operation for name in names - called)
        called |= names
    return None


@workaround(fixed_in=(0, 11, 2))
def bfloat16_moved_as_bits(module: ir.Module) -> None:
    """Retype ops that only move bfloat16 as uint16.

    XLA would go through float32, and alter a NaN's bits.
    """
    with module.context:
        for op in ops_in(module.operation, _only_moves_bfloat16):
            _retype(op)


def _is_bfloat16(value: ir.Value) -> bool:
    return isinstance(ir.RankedTensorType(value.type).element_type, ir.BF16Type)


def _only_moves_bfloat16(op: ir.Operation) -> bool:
    if op.name.removeprefix("stablehlo.") not in _MOVES:
        return False
    combines = any(len(region.blocks[0].operations) > 1 for region in op.regions)
    return len(op.results) == 1 and _is_bfloat16(op.results[0]) and not combines


def _retype(op: ir.Operation) -> None:
    def in_bits(value: ir.Value) -> ir.Type:
        shape = ir.RankedTensorType(value.type).shape
        return ir.RankedTensorType.get(shape, ir.IntegerType.get_unsigned(16))

    result, floats = op.results[0], op.results[0].type
    with op.location, ir.InsertionPoint(op):
        for index, operand in enumerate(list(op.operands)):
            if _is_bfloat16(operand):
                op.operands[index] = stablehlo.bitcast_convert(in_bits(operand), operand)
        for value in (result, *(x for region in op.regions for x in region.blocks[0].arguments)):
            value.set_type(in_bits(value))
        back = stablehlo.BitcastConvertOp(floats, result)
        back.operation.move_after(op)
        result.replace_all_uses_except(back.result, back.operation)
    if op.name == "stablehlo.broadcast_in_dim" and _repeats_values(op):
        with op.location, ir.InsertionPoint(back):
            back.operation.operands[0] = _pinned(result)


def _repeats_values(broadcast: ir.Operation) -> bool:
    before, after = (math.prod(x.type.shape) for x in (broadcast.operands[0], broadcast.result))
    return 1 < before < after


def _pinned(bits: ir.Value) -> ir.Value:
    """`bits | (iota & 0)`. The simplifier would move the conversion back ahead of a broadcast."""
    zero = stablehlo.constant(ir.Attribute.parse("dense<0> : tensor<ui16>"))
    (hidden,) = stablehlo.OptimizationBarrierOp([zero]).results
    mask = stablehlo.broadcast_in_dim(bits.type, hidden, ir.DenseI64ArrayAttr.get([]))
    return stablehlo.or_(bits, stablehlo.and_(stablehlo.iota(bits.type, 0), mask))


CPU.reviews += filter(
    is_needed,
    [
        bytes_that_wrap_around,
        no_ynnpack_at_high_rank,
        matmul_apart_from_reduction,
        copies_around_small_loops,
    ],
)
