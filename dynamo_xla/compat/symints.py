"""Symbolic numbers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource, TensorProperty
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as _fx_config
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

#: What a size that only data decides is taken to be.
_UNKNOWN_HINT = 8


def symbolic_expr(value: Any) -> Any:
    """The sympy expression of a SymInt, SymFloat or SymBool."""
    return value.node.expr


def size_hint(size: Any) -> Any:
    """The value that a symbolic number had when it was traced. Adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    node = size.node
    if node.hint is not None:
        return node.hint
    expr = node.expr.xreplace(node.shape_env.backed_var_to_val)
    return node.pytype(expr.xreplace(dict.fromkeys(expr.free_symbols, _UNKNOWN_HINT)))


def looks_contiguous(tensor: torch.Tensor) -> bool:
    """Whether a tensor was contiguous as traced. Unlike `is_contiguous`, it adds no guard."""
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size_hint(size) != 1 and size_hint(stride) != step:
            return False
        step *= size_hint(size)
    return True


def expr_or_int(size: Any) -> Any:
    return symbolic_expr(size) if isinstance(size, torch.SymInt) else size


def fixes_a_symbol(condition: Any) -> bool:
    return isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_Number


def evaluator(symbols: Sequence[Any], exprs: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    """A fast function from the values of the symbols to those of the expressions."""
    values = "".join(f"{PythonPrinter().doprint(expr)}, " for expr in exprs)
    return eval(f"lambda {', '.join(map(str, symbols))}: ({values})", dict(SYMPY_INTERP))


def assumptions(size: torch.SymInt) -> list[Any]:
    """All that the trace which made `size` has assumed of its symbols, as sympy conditions."""
    env = size.node.shape_env
    found = [guard.expr for guard in env.guards]
    found += [each.expr for asserts in env.deferred_runtime_asserts.values() for each in asserts]
    for symbol, bounds in env.var_to_range.items():
        found += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return [*dict.fromkeys(map(env.replace, found))]


def guarding_sizes_of_one() -> contextlib.AbstractContextManager[Any]:
    """Make a trace guard on a branch for size 1. By default it takes every size to be 2 or more."""
    return _fx_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def origin(size: torch.SymInt, symbol: Any) -> tuple[str, int | None]:
    """The Python expression behind a symbol of the same trace; for a size, its tensor and dim."""
    source = next(iter(size.node.shape_env.var_to_sources.get(symbol, ())), None)
    if getattr(source, "prop", None) is TensorProperty.SIZE:
        return source.base.name, source.idx  # type: ignore[union-attr]
    return str(symbol) if source is None else source.name, None


class Sandbox:
    """A shape environment for tracing with a finished trace's symbols, without adding to its
    guards.
    """

    def __init__(self) -> None:
        self._env = ShapeEnv()

    def copy_of(self, number: Any) -> Any:
        if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            return number
        node, env = number.node, self._env
        for symbol in node.expr.free_symbols - env.var_to_range.keys():
            hint = node.shape_env.backed_var_to_val.get(symbol, sympy.Integer(_UNKNOWN_HINT))
            env.backed_var_to_val[symbol] = hint
            env.var_to_range[symbol] = node.shape_env.var_to_range[symbol]
            env.var_to_sources[symbol] = [ConstantSource(str(symbol))]
        if not node.expr.free_symbols:
            return size_hint(number)
        return type(number)(SymNode(node.expr, env, node.pytype, size_hint(number)))

    def new_size(self, name: str, hint: int) -> Any:
        symbol = self._env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=hint)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        options = {"allow_non_fake_inputs": True, "allow_fallback_kernels": False}
        with FakeTensorMode(shape_env=self._env, **options), enable_python_dispatcher():  # type: ignore[arg-type]
            yield

    def guards(self) -> list[Any]:
        groups: list[Any] = [self._env.guards, *self._env.deferred_runtime_asserts.values()]
        return [each.expr for group in groups for each in group]
