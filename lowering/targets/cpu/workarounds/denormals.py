"""Rescaling `exp`, `log` and `rsqrt`, whose approximations in XLA:CPU flush denormals."""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from dynamo_xla.lowering.targets.cpu.modules import ops_in

#: Brings every denormal into the normal range.
_SCALE = 2.0**64
#: By element type: its dtype, and an exponent under which `exp` nears the denormals.
_TYPES: dict[str, tuple[type, float]] = {"f32": (np.float32, -64.0), "f64": (np.float64, -512.0)}
_Step = tuple[Callable[[ir.Value, ir.Value], ir.Value], float, float]


def rescale_denormals(module: ir.Module) -> None:
    with module.context:
        for op in ops_in(module.operation, _is_approximated):
            with op.location:
                _rescale(op)


def _is_approximated(op: ir.Operation) -> bool:
    if op.name.removeprefix("stablehlo.") not in ("exponential", "log", "rsqrt"):
        return False
    kind = ir.RankedTensorType(op.results[0].type)
    return kind.has_static_shape and str(kind.element_type) in _TYPES


def _steps(name: str, element: str) -> tuple[float, _Step, _Step]:
    """A bound, and the steps before and after the op: each with its operand under it and above."""
    dtype, low_exponent = _TYPES[element]
    add, multiply, tiny = stablehlo.add, stablehlo.multiply, float(np.finfo(dtype).tiny)
    if name == "stablehlo.exponential":
        return low_exponent, (add, 48.0, 0.0), (multiply, math.exp(-48), 1.0)
    if name == "stablehlo.rsqrt":
        return tiny, (multiply, _SCALE, 1.0), (multiply, math.sqrt(_SCALE), 1.0)
    return tiny, (multiply, _SCALE, 1.0), (add, -math.log(_SCALE), 0.0)


def _rescale(op: ir.Operation) -> None:
    x, kind = op.operands[0], ir.RankedTensorType(op.results[0].type)
    bound, before, after = _steps(op.name, str(kind.element_type))

    def full(number: float) -> ir.Value:
        element = ir.FloatAttr.get(kind.element_type, number)
        return stablehlo.constant(ir.DenseElementsAttr.get_splat(kind, element))

    def applied(step: _Step, value: ir.Value) -> ir.Value:
        return step[0](value, stablehlo.select(is_low, full(step[1]), full(step[2])))

    with ir.InsertionPoint(op):
        is_low = stablehlo.compare(x, full(bound), stablehlo.ComparisonDirectionAttr.get("LT"))
        inner = ir.Operation.create(op.name, [kind], [applied(before, x)]).result
        op.results[0].replace_all_uses_with(applied(after, inner))
    op.erase()
