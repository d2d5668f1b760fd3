"""Symbolic numbers."""

from typing import Any

import torch


def symbolic_expr(value: Any) -> Any:
    """The sympy expression of a SymInt, SymFloat or SymBool."""
    return value.node.expr


def size_hint(size: Any, unknown: int = 8) -> Any:
    """The value that a symbolic number had when it was traced. Adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    node = size.node
    if node.hint is not None:
        return node.hint
    expr = node.expr.xreplace(node.shape_env.backed_var_to_val)
    return node.pytype(expr.xreplace(dict.fromkeys(expr.free_symbols, unknown)))
