"""Keeping YNNPACK from fusing a matmul with a reduction before or after it.

One such fusion costs a program a second compile and all its YNNPACK reductions; see
`compile_faults.py`. A matmul's operands and result are written out in any case.
"""

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.modules import ops_named

_LARGE = 1 << 12
_ARITHMETIC = {f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide")}
#: XLA folds these into the matmul, so the barrier goes on their far side.
_VIEWS = {"stablehlo.reshape", "stablehlo.transpose"}


def fence_matmuls(module: ir.Module) -> None:
    with module.context:
        for product in ops_named(module.operation, "stablehlo.dot_general"):
            for index in range(2):
                if _is_made_by(source := _before_views(product.operands[index]), _ARITHMETIC):
                    _fence(source)
            for result in _where_arithmetic_reads(product.results[0]):
                _fence(result)


def _is_made_by(value: ir.Value, names: set[str]) -> bool:
    return not isinstance(value.owner, ir.Block) and _maker(value).name in names


def _maker(result: ir.Value) -> ir.Operation:
    return ir.OpResult(result).owner.operation


def _before_views(value: ir.Value) -> ir.Value:
    return _before_views(_maker(value).operands[0]) if _is_made_by(value, _VIEWS) else value


def _where_arithmetic_reads(value: ir.Value) -> list[ir.Value]:
    readers = [use.owner.operation for use in value.uses]
    if any(reader.name in {*_ARITHMETIC, "stablehlo.reduce"} for reader in readers):
        return [value]
    views = (reader.results[0] for reader in readers if reader.name in _VIEWS)
    return [found for view in views for found in _where_arithmetic_reads(view)]


def _fence(value: ir.Value) -> None:
    declared, maker = ir.RankedTensorType(value.type), _maker(value)
    if declared.has_static_shape and math.prod(declared.shape) >= _LARGE:
        with maker.location, ir.InsertionPoint(maker):
            barrier = stablehlo.OptimizationBarrierOp([value]).operation
        barrier.move_after(maker)
        value.replace_all_uses_except(barrier.results[0], barrier)
