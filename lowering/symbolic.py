"""Evaluating torch's symbolic sizes, on plain ints or on JAX's symbolic dimensions."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

from dynamo_xla.compat import symints
from dynamo_xla.lowering.nodes import SYMBOLIC, tensors_in

#: By sympy's or torch's name: how Python writes the function, and the function.
FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Add": ("+", lambda *terms: sum(terms)),
    "Mul": ("*", lambda *factors: math.prod(factors)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), ("**", operator.pow)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ("//", operator.floordiv)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ("/", operator.truediv)),
    **dict.fromkeys(("Mod", "PythonMod"), ("%", operator.mod)),
    "Max": ("max", lambda *sizes: functools.reduce(_extreme(max, jax.core.max_dim), sizes)),
    "Min": ("min", lambda *sizes: functools.reduce(_extreme(min, jax.core.min_dim), sizes)),
    "Abs": ("abs", lambda size: _extreme(max, jax.core.max_dim)(size, -size)),
    "Identity": ("same", lambda size: size),
    "ToFloat": ("float", float),
    "FloorToInt": ("floor", math.floor),
    "CeilToInt": ("ceil", math.ceil),
    "TruncToInt": ("int", math.trunc),
    "RoundToInt": ("round", round),
    "OpaqueUnaryFn_sqrt": ("sqrt", math.sqrt),
    "OpaqueUnaryFn_log2": ("log2", math.log2),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "LessThan": ("<=", operator.le),
    "StrictLessThan": ("<", operator.lt),
    "GreaterThan": (">=", operator.ge),
    "StrictGreaterThan": (">", operator.gt),
    "And": ("and", lambda *terms: all(terms)),
    "Or": ("or", lambda *terms: any(terms)),
    "Not": ("not", operator.not_),
}
_ROUNDED_QUOTIENTS: dict[str, Callable[..., Any]] = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda size, step: -(-size // step),
    "TruncToInt": lambda size, step: (
        jax.core.max_dim(size, 0) // step - jax.core.max_dim(-size, 0) // step
    ),
}
#: Floats with a larger denominator, such as 0.1, round in ways that a ratio would not.
_MAX_DENOMINATOR = 1 << 10


def _extreme(of_numbers: Callable[..., Any], of_dims: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: (of_dims if any(map(jax.export.is_symbolic_dim, (a, b))) else of_numbers)(
        a, b
    )


def evaluate(expr: Any, known: Mapping[Any, Any]) -> Any:
    """The value of a sympy expression. Raises KeyError if `known` does not determine it."""
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if expr in known:
        return known[expr]
    name = type(expr).__name__
    if name in _ROUNDED_QUOTIENTS and any(map(jax.export.is_symbolic_dim, known.values())):
        return _ROUNDED_QUOTIENTS[name](*_ratio(expr.args[0], known))
    if name not in FUNCTIONS:
        raise KeyError(expr)
    return FUNCTIONS[name][1](*(evaluate(argument, known) for argument in expr.args))


def _ratio(expr: Any, known: Mapping[Any, Any]) -> tuple[Any, Any]:
    """A float expression as a numerator and a denominator. JAX's dimensions are only integers."""
    name = type(expr).__name__
    if expr.is_integer:
        return evaluate(expr, known), 1
    if expr.is_Number and (ratio := float(expr).as_integer_ratio())[1] <= _MAX_DENOMINATOR:
        return ratio
    parts = [_ratio(argument, known) for argument in expr.args]
    if name == "ToFloat":
        return parts[0]
    if name in ("IntTrueDiv", "FloatTrueDiv"):
        top, bottom = parts[0][0] * parts[1][1], parts[0][1] * parts[1][0]
        return (-top, -bottom) if isinstance(bottom, int) and bottom < 0 else (top, bottom)
    if name == "Mul":
        return math.prod(top for top, _ in parts), math.prod(bottom for _, bottom in parts)
    if name == "Add":
        return functools.reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
    raise ValueError(f"a size depends on {expr}, which is no ratio of whole numbers")


def size_value(size: Any, known: Mapping[Any, Any]) -> Any:
    return evaluate(symints.symbolic_expr(size), known) if isinstance(size, torch.SymInt) else size


def can_evaluate(expr: Any, known: Mapping[Any, Any]) -> bool:
    if expr.is_Number or expr in known:
        return True
    return type(expr).__name__ in FUNCTIONS and all(can_evaluate(each, known) for each in expr.args)


def symbols_of(number: Any) -> set[Any]:
    return symints.symbolic_expr(number).free_symbols if isinstance(number, SYMBOLIC) else set()


def shape_symbols(value: Any) -> set[Any]:
    return {s for tensor in tensors_in(value) for size in tensor.shape for s in symbols_of(size)}


def stride_symbols(value: Any) -> set[Any]:
    return {s for tensor in tensors_in(value) for step in tensor.stride() for s in symbols_of(step)}
