"""What a Python function's behaviour depends on, as a value to compare with a later one."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

#: What is reached through more steps than this, or is a larger array, counts by its identity.
_MAX_DEPTH, _MAX_HASHED_BYTES = 16, 1 << 20
_LIBRARIES = "jax", "jaxlib", "numpy", "torch", *sys.stdlib_module_names
_CONSTANTS = type(None), bool, int, float, complex, str, bytes, np.generic


class _Same:
    """Equal only to another of the same object. It holds that, so no other can take its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(function: Any) -> list[Any]:
    """Its code, and the values that it reaches: defaults, closures, globals and attributes."""
    return [*_parts(function, (), {}, _MAX_DEPTH)]


def _is_of_a_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _parts(value: Any, names: tuple[str, ...], seen: dict[Any, Any], depth: int) -> Iterator[Any]:
    """`names` are the attributes that the code which holds `value` may read."""
    if isinstance(value, _CONSTANTS):
        yield type(value), repr(value)
    elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_HASHED_BYTES:
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif (key := (id(value), names)) in seen:
        yield [*seen].index(key)
    elif depth and (inside := _inside(value, names)) is not None:
        seen[key] = value
        own, names, members = inside
        yield own, len(members)
        for member in members:
            yield from _parts(member, names, seen, depth - 1)
    else:
        yield _Same(value)


def _inside(value: Any, names: tuple[str, ...]) -> tuple[Any, tuple[str, ...], list[Any]] | None:
    """What tells a value's kind, the names for its members, and those. None if it is opaque."""
    if isinstance(value, types.FunctionType):
        code, is_own = value.__code__, not _is_of_a_library(value.__globals__.get("__name__"))
        names = tuple(_names(code)) if is_own else ()
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        read = [value.__globals__[name] for name in names if name in value.__globals__]
        return _Same(code), names, [value.__defaults__, value.__kwdefaults__, *cells, *read]
    if isinstance(value, types.MethodType):
        own = getattr(value.__func__, "__code__", None)
        return "method", tuple(_names(own)) if own else (), [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return "partial", names, [value.func, value.args, value.keywords]
    if isinstance(value, tuple | list | dict):
        return type(value), names, [*value.items()] if isinstance(value, dict) else [*value]
    if isinstance(value, types.ModuleType | type):
        if _is_of_a_library(value.__module__ if isinstance(value, type) else value.__name__):
            return None
        spaces = map(vars, value.__mro__[:-1] if isinstance(value, type) else [value])
        return (
            _Same(value),
            names,
            [own[x] for own in spaces for x in ("__call__", *names) if x in own],
        )
    if hasattr(value, "__dict__") and not _is_of_a_library(type(value).__module__):
        return "object", names, [type(value), vars(value)]
    # What `jax.jit` or `jax.custom_vjp` has wrapped.
    wrapped = vars(value).get("__wrapped__") if hasattr(value, "__dict__") else None
    return None if wrapped is None else (_Same(value), names, [wrapped])


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
