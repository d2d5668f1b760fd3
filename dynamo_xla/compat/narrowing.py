"""Rewriting a jaxpr so that 32-bit types stand in for 64-bit ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend import core

Types = Mapping[np.dtype, np.dtype]
FLOATS: Types = {
    np.dtype("float64"): np.dtype("float32"),
    np.dtype("complex128"): np.dtype("complex64"),
}
#: Unsigned integers stay, as the bits of random numbers.
NUMBERS: Types = {**FLOATS, np.dtype("int64"): np.dtype("int32")}


def narrowed(traced: Any, types: Types) -> Any:
    """The closed jaxpr with these types replaced, in its arguments and results too."""
    return _Narrower(types).parameter(traced)


class _Narrower:
    def __init__(self, types: Types) -> None:
        self._types = types
        self._variables: dict[Any, Any] = {}
        #: By `id`, with the original. A jaxpr that is called twice is then still lowered once.
        self._jaxprs: dict[int, tuple[Any, Any]] = {}

    def parameter(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if id(value) not in self._jaxprs:
                self._jaxprs[id(value)] = value, self._jaxpr(value)
            return self._jaxprs[id(value)][1]
        if type(value) in (tuple, list):
            return type(value)(map(self.parameter, value))
        return self._types.get(value, value) if isinstance(value, np.dtype) else value

    def _jaxpr(self, old: Any) -> Any:
        if not isinstance(old, core.Jaxpr):
            return old.replace(
                jaxpr=self.parameter(old.jaxpr), consts=[*map(self._array, old.consts)]
            )
        equations = [
            each.replace(
                invars=[*map(self._atom, each.invars)],
                outvars=[*map(self._atom, each.outvars)],
                params={name: self.parameter(value) for name, value in each.params.items()},
            )
            for each in old.eqns
        ]
        parts = {
            name: [*map(self._atom, getattr(old, name))]
            for name in ("constvars", "invars", "outvars")
        }
        if core.Jaxpr is core.ClosedJaxpr:  # from jax 0.11 on
            parts["consts"] = [*map(self._array, old.consts)]  # type: ignore[attr-defined]
        return old.replace(eqns=equations, **parts)

    def _atom(self, atom: Any) -> Any:
        wide: Any = getattr(atom.aval, "dtype", None)
        if (dtype := self._types.get(wide)) is None:
            return atom
        aval = atom.aval.update(dtype=dtype, weak_type=False)
        if isinstance(atom, core.Literal):
            return core.Literal(self._array(np.asarray(atom.val, wide)), aval)
        return self._variables.setdefault(atom, type(atom)(aval))

    def _array(self, value: Any) -> Any:
        if (dtype := self._types.get(value.dtype)) is None:
            return value
        if dtype.kind == "i":  # the extremes mean "none yet", or "no bound"
            value = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(dtype)
