"""Rewrites of StableHLO for speed: layout constraints, fences, and reductions that suit YNNPACK."""

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.layout import ROW_MAJOR
from dynamo_xla.lowering.targets.cpu.modules import is_made_by, maker_of, ops_in, ops_named

#: YNNPACK takes no smaller reduction.
_LARGE = 1 << 12
_ATTRIBUTES = "mhlo.frontend_attributes"


def sum_over_unit_axes(module: ir.Module) -> None:
    """Fold size-1 axes into large sums. YNNPACK is 20 times slower with them."""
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


_ARITHMETIC = {f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide")}
#: XLA folds these into the matmul, so the barrier goes on their far side.
_VIEWS = {"stablehlo.reshape", "stablehlo.transpose"}


def fence_matmuls(module: ir.Module) -> None:
    """Keep YNNPACK from fusing a matmul with a reduction before or after it.

    One such fusion costs a program a second compile and all its YNNPACK reductions; see
    `workarounds/compile_faults.py`. A matmul's operands and result are written out in any case.
    """
    with module.context:
        for product in ops_named(module.operation, "stablehlo.dot_general"):
            for index in range(2):
                if is_made_by(source := _before_views(product.operands[index]), _ARITHMETIC):
                    _fence(source)
            for result in _where_arithmetic_reads(product.results[0]):
                _fence(result)


def fence_narrow_joins(module: ir.Module) -> None:
    """Write out a concatenation or a padding of 16-bit floats along the last axis.

    It is a branch in the innermost loop. LLVM vectorises only a short loop that has one, and the
    roundings of the ops that XLA fuses with it make the loop long.
    """
    with module.context:
        for op in ops_in(module.operation, _joins_narrow_rows):
            _fence(op.results[0])


def _joins_narrow_rows(op: ir.Operation) -> bool:
    if op.name not in ("stablehlo.concatenate", "stablehlo.pad"):
        return False
    first, result = (ir.RankedTensorType(x.type) for x in (op.operands[0], op.results[0]))
    is_narrow = isinstance(result.element_type, ir.BF16Type | ir.F16Type)
    return is_narrow and first.shape[-1:] != result.shape[-1:]


def _before_views(value: ir.Value) -> ir.Value:
    return _before_views(maker_of(value).operands[0]) if is_made_by(value, _VIEWS) else value


def _where_arithmetic_reads(value: ir.Value) -> list[ir.Value]:
    readers = [use.owner.operation for use in value.uses]
    if any(reader.name in {*_ARITHMETIC, "stablehlo.reduce"} for reader in readers):
        return [value]
    views = (reader.results[0] for reader in readers if reader.name in _VIEWS)
    return [found for view in views for found in _where_arithmetic_reads(view)]


def _fence(value: ir.Value) -> None:
    declared, maker = ir.RankedTensorType(value.type), maker_of(value)
    if declared.has_static_shape and math.prod(declared.shape) >= _LARGE:
        with maker.location, ir.InsertionPoint(maker):
            barrier = stablehlo.OptimizationBarrierOp([value]).operation
        barrier.move_after(maker)
        value.replace_all_uses_except(barrier.results[0], barrier)


def constrain_marked_barriers(module: ir.Module) -> None:
    """Add a layout constraint to each marked barrier.

    JAX does not promise to load one from a bundle.
    """
    with module.context:
        for op in ops_named(module.operation, "stablehlo.optimization_barrier"):
            is_marked = _ATTRIBUTES in op.attributes and ROW_MAJOR in str(
                op.attributes[_ATTRIBUTES]
            )
            # A bundle's free sizes are filled in later, and would not pass through a constraint.
            if is_marked and ir.RankedTensorType(op.operands[0].type).has_static_shape:
                with op.location, ir.InsertionPoint(op):
                    op.operands[0] = _row_major(op.operands[0])


def _row_major(x: ir.Value) -> ir.Value:
    rank = ir.RankedTensorType(x.type).rank
    minor_first = ir.Attribute.parse(f"dense<{[*range(rank)][::-1]}> : tensor<{rank}xindex>")
    layouts = ir.ArrayAttr.get([minor_first])
    return stablehlo.CustomCallOp(
        [x.type], [x], "LayoutConstraint", operand_layouts=layouts, result_layouts=layouts
    ).result
