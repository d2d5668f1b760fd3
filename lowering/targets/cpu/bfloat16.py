"""A StableHLO pass that rounds to bfloat16 with integer arithmetic.

Eager rounds after every op. A loop with XLA's own `convert` and `reduce_precision` between its ops
takes several times as long as one with this form, which gives the same bits.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.modules import is_made_by, maker_of, ops_in

_REDUCE_PRECISION = "stablehlo.reduce_precision"
_EXPONENT_BITS, _MANTISSA_BITS = 8, 7
_DROPPED_BITS, _QUIET_NAN_BIT = 16, 1 << 22


def round_with_integers(module: ir.Module) -> None:
    rounded: set[ir.Value] = set()
    with module.context:
        for op in ops_in(module.operation, _rounds_to_bfloat16):
            x = op.operands[0]
            if x not in rounded:  # else the op only hides `x` from the simplifier, as the bits do
                with op.location, ir.InsertionPoint(op):
                    x = _rounded(_before_rounding(x))
                rounded.add(x)
            op.results[0].replace_all_uses_with(x)
            op.erase()


def _is_explicit_rounding(op: ir.Operation) -> bool:
    return op.name == _REDUCE_PRECISION and tuple(
        ir.IntegerAttr(op.attributes[name]).value for name in ("exponent_bits", "mantissa_bits")
    ) == (_EXPONENT_BITS, _MANTISSA_BITS)


def _rounds_to_bfloat16(op: ir.Operation) -> bool:
    if op.name != "stablehlo.convert" and not _is_explicit_rounding(op):
        return False
    source, result = (ir.RankedTensorType(x.type) for x in (op.operands[0], op.results[0]))
    # From bfloat16, a `convert` only changes which sizes are free.
    expected = ir.F32Type if op.name == "stablehlo.convert" else ir.BF16Type
    return (
        isinstance(result.element_type, ir.BF16Type)
        and isinstance(source.element_type, expected)
        and all(each.has_static_shape and each.rank for each in (source, result))
    )


def _like(x: ir.Value, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(ir.RankedTensorType(x.type).shape, element)


def _before_rounding(x: ir.Value) -> ir.Value:
    """`x` in float32, without a rounding that is about to be repeated."""
    if isinstance(ir.RankedTensorType(x.type).element_type, ir.BF16Type):
        return stablehlo.convert(_like(x, ir.F32Type.get()), x)
    is_repeated = is_made_by(x, {_REDUCE_PRECISION}) and _is_explicit_rounding(maker_of(x))
    return maker_of(x).operands[0] if is_repeated else x


def _rounded(x: ir.Value) -> ir.Value:
    """To nearest, ties to even. A NaN stays one, and keeps its sign."""
    words = _like(x, ir.IntegerType.get_unsigned(32))

    def splat(number: int) -> ir.Value:
        scalar = stablehlo.constant(ir.Attribute.parse(f"dense<{number}> : tensor<ui32>"))
        return stablehlo.broadcast_in_dim(words, scalar, ir.DenseI64ArrayAttr.get([]))

    bits, shift = stablehlo.bitcast_convert(words, x), splat(_DROPPED_BITS)
    is_odd = stablehlo.and_(stablehlo.shift_right_logical(bits, shift), splat(1))
    nearest = stablehlo.add(stablehlo.add(bits, splat((1 << _DROPPED_BITS - 1) - 1)), is_odd)
    is_nan = stablehlo.compare(x, x, stablehlo.ComparisonDirectionAttr.get("NE"))
    chosen = stablehlo.select(is_nan, stablehlo.or_(bits, splat(_QUIET_NAN_BIT)), nearest)
    high = stablehlo.shift_right_logical(chosen, shift)
    halves = stablehlo.convert(_like(x, ir.IntegerType.get_unsigned(16)), high)
    return stablehlo.bitcast_convert(_like(x, ir.BF16Type.get()), halves)
