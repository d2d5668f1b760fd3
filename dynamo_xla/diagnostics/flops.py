"""Counting arithmetic in a traced program. XLA's own count skips library calls and loop trips."""

import math
from typing import Any

_FREE = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "iota", "optimization_barrier", "pad", "reshape", "rev"),
    *("slice", "squeeze", "transpose", "split", "unstack", "stack"),
}


def count_flops(jaxpr: Any) -> int:
    """Count two FLOPs per multiply-add, and one per element otherwise.

    A loop of unknown length counts once.
    """
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> int:
    name, parameters = equation.primitive.name, equation.params
    values = [v for p in parameters.values() for v in (p if isinstance(p, tuple) else (p,))]
    if bodies := [count_flops(value) for value in values if hasattr(value, "eqns")]:
        return max(bodies) if name == "cond" else sum(bodies) * parameters.get("length", 1)
    sizes = [math.prod(var.aval.shape) for var in (*equation.outvars, *equation.invars)]
    if name == "dot_general":
        (contracted, _), _ = parameters["dimension_numbers"]
        return 2 * sizes[0] * math.prod(equation.invars[0].aval.shape[d] for d in contracted)
    if name == "conv_general_dilated":
        outputs = equation.invars[1].aval.shape[parameters["dimension_numbers"].rhs_spec[0]]
        return 2 * sizes[0] * sizes[2] // outputs
    return 0 if name in _FREE else max(sizes, default=0)
