"""Guards: what tracing assumed of the input sizes, as JSON. A call that breaks one is refused.

A guard is a number, a symbol's name, or a list of a function's name and its arguments.
"""

from collections.abc import Mapping
from typing import Any

from dynamo_xla.lowering.symbolic import FUNCTIONS

Guard = Any


def encode(expr: Any) -> Guard:
    """Turn a sympy expression into JSON. Raises ValueError for a function that has no form here."""
    if expr.is_Symbol:
        return str(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if type(expr).__name__ not in FUNCTIONS:
        raise ValueError(
            f"The model's path depends on its input sizes through {expr}, which a bundle cannot "
            "check. Leave those sizes out of dynamic_shapes."
        )
    return [type(expr).__name__, *map(encode, expr.args)]


def holds(guard: Guard, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(value_of(guard, sizes))
    except (ArithmeticError, ValueError):  # the model's own arithmetic would fail at these sizes
        return False


def value_of(guard: Guard, sizes: Mapping[str, int]) -> Any:
    if isinstance(guard, list):
        return FUNCTIONS[guard[0]][1](*(value_of(each, sizes) for each in guard[1:]))
    return sizes[guard] if isinstance(guard, str) else guard


def in_words(guard: Guard, names: Mapping[str, str]) -> str:
    """Write a guard as Python, with `names` for its symbols."""
    if not isinstance(guard, list):
        return names.get(guard, str(guard))
    sign, parts = FUNCTIONS[guard[0]][0], [in_words(each, names) for each in guard[1:]]
    is_infix = not sign[0].isalpha() or sign in ("and", "or")
    return f"({f' {sign} '.join(parts)})" if is_infix else f"{sign}({', '.join(parts)})"


def solve(size: str, value: int) -> tuple[str, int] | None:
    """Find the symbol and its value in a manifest's size, such as `s0` or `2*s0 + 1`.

    Returns None if no whole number gives `value`. torch allows only these linear forms.
    """
    terms = size.replace(" - ", " + -").split(" + ")
    factor, _, symbol = terms[0].rpartition("*")
    whole, remainder = divmod(value - sum(map(int, terms[1:])), int(factor or 1))
    return None if remainder else (symbol, whole)
