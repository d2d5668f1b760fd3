"""torch's type rules: casts, promotion, and the widening of 16-bit floats."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from dynamo_xla.compat import modes, symints
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.lowering import context, nodes

Number = bool | int | float | complex


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_exact(dtype: Any) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)


def widened(dtype: Any) -> np.dtype:
    """The type that torch computes in: 16-bit floats are rounded once, at the end."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if dtype.itemsize <= 2 and is_float(dtype) else dtype


def cast(value: Any, dtype: Any) -> Array:
    """Convert an array or a Python number as torch does."""
    dtype = np.dtype(dtype)
    if not isinstance(value, jax.Array):
        if jax.export.is_symbolic_dim(value):
            return jnp.asarray(value).astype(dtype)
        if isinstance(value, complex) and not is_complex(dtype):
            value = bool(value) if dtype == np.bool_ else value.real
        with np.errstate(all="ignore"):
            return lax.convert_element_type(np.asarray(value).astype(dtype), dtype)
    if value.dtype == dtype and not value.weak_type:  # type: ignore[attr-defined]
        return value
    if dtype == np.bool_:
        return value != 0
    if is_complex(value.dtype) and not is_complex(dtype):
        value = value.real
    if dtype == jnp.float8_e4m3fn and _eager_saturates():
        value = jnp.clip(convert(value, np.dtype(np.float32)), -448, 448)
    return convert(value, dtype)


@functools.cache
def _eager_saturates() -> bool:
    """Whether eager clamps to the range of float8_e4m3fn, which has no infinity.

    Older torch gives NaN.
    """
    with modes.plain_torch():
        return bool(torch.tensor(1e9, device="cpu").to(torch.float8_e4m3fn).float() == 448)


@context.building_block
def convert(x: Array, dtype: np.dtype) -> Array:
    if is_float(x.dtype) and dtype == np.uint64:  # its upper half is no signed integer
        return jnp.where(x < 0, widen(x).astype(np.int64).astype(dtype), widen(x).astype(dtype))
    if is_float(x.dtype) and is_exact(dtype):
        x = widen(x).astype(integer_on_the_way(dtype))
    return lax.convert_element_type(x, dtype)


def integer_on_the_way(dtype: np.dtype) -> Any:
    """The wide integer that torch casts a float through, before it wraps: -1.0 is 255 in uint8."""
    return np.int32 if dtype in (np.int8, np.int16, np.int32) else np.int64


def widen(x: Array) -> Array:
    return cast(x, widened(x.dtype))


@context.building_block
def accumulator(dtype: np.dtype) -> np.dtype:
    """The type of a running sum or product, and of a variance on its way."""
    return widened(dtype)


def rounded_operand(value: Any) -> Any:
    """Round a scalar to a 16-bit tensor's type, as most of torch's CPU kernels do before they
    compute.
    """
    result = context.result_example()
    is_narrow = result.is_cpu and result.is_floating_point() and result.itemsize == 2
    return cast(value, context.result_dtype()) if is_narrow else value


def for_compute(value: Any, dtype: Any = None) -> Array:
    """An operand in the type that the op computes in; by default that of its result."""
    dtype = np.dtype(context.result_dtype() if dtype is None else dtype)
    if isinstance(value, jax.Array) and value.ndim:
        value = cast(value, dtype)  # for scalars, see `rounded_operand`
    return cast(value, widened(dtype))


def common_dtype() -> np.dtype:
    """The promoted type of the current op's first two operands."""

    def stand_in(arg: Any) -> Any:
        value = nodes.example(arg)
        if isinstance(value, torch.Tensor):
            return torch.empty((1,) * min(value.dim(), 1), dtype=value.dtype, device="meta")
        return symints.size_hint(value)

    with modes.plain_torch():
        return TO_NUMPY[torch.result_type(*map(stand_in, context.current().node.args[:2]))]


def lowest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return np.False_
    return np.array(-np.inf if is_float(dtype) else np.iinfo(dtype).min, dtype)


def highest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return np.True_
    return np.array(np.inf if is_float(dtype) else np.iinfo(dtype).max, dtype)
