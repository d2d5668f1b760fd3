"""Deciding in what order, and at which point, XLA:CPU writes an array to memory.

A barrier fixes the point but not the order, so XLA would put off a transpose and fuse it into
its reader. Alone, a transpose is copied in blocks; fused, it is up to ten times slower.
"""

from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering import context
from dynamo_xla.lowering.targets.cpu.modules import ops_named

_ATTRIBUTES, _MARK = "mhlo.frontend_attributes", "row_major"


def materialize(x: Array) -> Array:
    """Force `x` into memory at this point, in row-major order."""
    if x.ndim < 2 or context.current().partitioned:  # a constraint would gather the shards
        return lax.optimization_barrier(x)
    with set_xla_metadata(**{_MARK: "true"}):
        return lax.optimization_barrier(x)


def transpose_copy(matrix: Array) -> Array:
    return materialize(materialize(matrix).T)


def constrain_marked_barriers(module: ir.Module) -> None:
    """Add a layout constraint to each marked barrier.

    JAX does not promise to load one from a bundle.
    """
    with module.context:
        for op in ops_named(module.operation, "stablehlo.optimization_barrier"):
            is_marked = _ATTRIBUTES in op.attributes and _MARK in str(op.attributes[_ATTRIBUTES])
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
