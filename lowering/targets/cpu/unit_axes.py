"""Folding size-1 axes into large sums.

YNNPACK is 20 times slower with them, as in any batch of one.
"""

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.modules import ops_named

#: YNNPACK takes no smaller reduction.
_LARGE = 1 << 12


def sum_over_unit_axes(module: ir.Module) -> None:
    with module.context:
        for op in ops_named(module.operation, "stablehlo.reduce"):
            if _is_large_sum(op) and 1 in op.results[0].type.shape:
                _take_in_unit_axes(op)


def _is_large_sum(reduce: ir.Operation) -> bool:
    terms = ir.RankedTensorType(reduce.operands[0].type)
    body = [op.operation.name for op in reduce.regions[0].blocks[0].operations]
    is_sum = body == ["stablehlo.add", "stablehlo.return"]
    return is_sum and terms.has_static_shape and math.prod(terms.shape) >= _LARGE


def _take_in_unit_axes(reduce: ir.Operation) -> None:
    result, declared = reduce.results[0], ir.RankedTensorType(reduce.results[0].type)
    units = (axis for axis, size in enumerate(reduce.operands[0].type.shape) if size == 1)
    axes = sorted({*ir.DenseI64ArrayAttr(reduce.attributes["dimensions"]), *units})
    with reduce.location, ir.InsertionPoint(reduce):
        reduce.attributes["dimensions"] = ir.DenseI64ArrayAttr.get(axes)
        kept = [size for size in declared.shape if size != 1]
        result.set_type(ir.RankedTensorType.get(kept, declared.element_type))
        back = stablehlo.ReshapeOp(declared, result)
        back.operation.move_after(reduce)
        result.replace_all_uses_except(back.result, back.operation)
