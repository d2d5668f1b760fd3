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

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *sizes: functools.reduce(jax.core.max_dim, sizes),
    "Min": lambda *sizes: functools.reduce(jax.core.min_dim, sizes),
}
_ROUNDED_QUOTIENTS: dict[str, Callable[..., Any]] = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda size, step: -(-size // step),
}


def _form(expr: Any) -> tuple[Callable[..., Any] | None, Any]:
    """Its function and arguments. A rounded quotient stays in integers."""
    name = type(expr).__name__
    if name in _ROUNDED_QUOTIENTS and type(expr.args[0]).__name__ == "IntTrueDiv":
        return _ROUNDED_QUOTIENTS[name], expr.args[0].args
    return _FUNCTIONS.get(name), expr.args


def evaluate(expr: Any, known: Mapping[Any, Any]) -> Any:
    """The value of a sympy expression. Raises KeyError if `known` does not determine it."""
    if expr.is_Integer:
        return int(expr)
    if expr in known:
        return known[expr]
    function, arguments = _form(expr)
    if function is None:
        raise KeyError(expr)
    return function(*(evaluate(argument, known) for argument in arguments))


def size_value(size: Any, known: Mapping[Any, Any]) -> Any:
    return evaluate(symints.symbolic_expr(size), known) if isinstance(size, torch.SymInt) else size


def can_evaluate(expr: Any, known: Mapping[Any, Any]) -> bool:
    if expr.is_Integer or expr in known:
        return True
    function, arguments = _form(expr)
    return function is not None and all(can_evaluate(argument, known) for argument in arguments)


def symbols_of(number: Any) -> set[Any]:
    return symints.symbolic_expr(number).free_symbols if isinstance(number, SYMBOLIC) else set()


def shape_symbols(value: Any) -> set[Any]:
    return {s for tensor in tensors_in(value) for size in tensor.shape for s in symbols_of(size)}


def stride_symbols(value: Any) -> set[Any]:
    return {s for tensor in tensors_in(value) for step in tensor.stride() for s in symbols_of(step)}
