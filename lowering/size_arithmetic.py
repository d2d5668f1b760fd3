"""Python arithmetic on sizes in an exported program, where a size is known only at run time.

Whole numbers stay JAX's symbolic dimensions. Floats and bools become 0-d arrays.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _to_integer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x).astype(np.int64)


#: By the function's name in a graph. Those of `operator` take arrays as they are.
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in ("sqrt", "log2", "sin", "cos", "tan", "tanh")},
    "float": lambda x: x.astype(np.float64),
    "int": _to_integer(jnp.trunc),
    "trunc": _to_integer(jnp.trunc),
    "floor": _to_integer(jnp.floor),
    "ceil": _to_integer(jnp.ceil),
    "round": _to_integer(jnp.rint),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "not": jnp.logical_not,
    "ite": jnp.where,
    "sum": sum,
}


def is_unknown(value: Any) -> bool:
    return isinstance(value, jax.Array) or jax.export.is_symbolic_dim(value)


def on_arrays(function: Callable[..., Any], args: Sequence[Any]) -> jax.Array:
    name = function.__name__.removeprefix("_").removeprefix("sym_")
    arrays = jax.tree.map(lambda x: jnp.asarray(x) if jax.export.is_symbolic_dim(x) else x, [*args])
    return _ON_ARRAYS.get(name, function)(*arrays)


def surely_ordered(*sizes: Any) -> bool:
    """Whether JAX can prove that the sizes do not decrease. It does not know torch's guards."""
    try:
        return all(low <= high for low, high in itertools.pairwise(sizes))
    except jax.core.InconclusiveDimensionOperation:
        return False
