"""The CPU target with kernels. What no kernel takes is lowered as for the plain CPU target."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.compat import symints
from dynamo_xla.kernels.extents import Extent
from dynamo_xla.lowering import context, nodes, registry
from dynamo_xla.lowering.padding import sizes
from dynamo_xla.lowering.registry import Function
from dynamo_xla.lowering.targets.cpu.casts import narrowest
from dynamo_xla.lowering.targets.cpu.target import CPU

FLOATS = np.float32, jnp.bfloat16, np.float16
#: Smaller ops are left to XLA, which can fuse them. In multiply-adds, and in elements.
MIN_WORK, MIN_ELEMENTS = 1 << 17, 1 << 12

_own: dict[Any, Callable[..., Any]] = {}
WITH_KERNELS = dataclasses.replace(
    CPU,
    name="cpu with kernels",
    replacements=ChainMap(_own, CPU.replacements),
)


def kernel_rule(*ops: Any) -> Callable[[Function], Function]:
    """Register a rule that launches a kernel. It returns None to leave the op to XLA.

    An op that another library defines is given by its name.
    """

    def register(function: Function) -> Function:
        for op in ops:
            rule = functools.wraps(function)(functools.partial(_kernel_or_xla, function))
            _own[op if isinstance(op, str) else registry.overloads([op])[0]] = rule
        return function

    return register


def overrides(block: Any) -> Callable[[Function], Function]:
    """Register this target's form of a building block, in place of the plain CPU target's."""
    return lambda function: _own.setdefault(block, function)  # type: ignore[return-value]


def kernel_block(block: Any) -> Callable[[Function], Function]:
    """`kernel_rule` for a building block."""

    def register(function: Function) -> Function:
        @overrides(block)
        def kernel_or_xla(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs) if is_top_level() else None
            plain = CPU.replacements.get(block, context.portable_form(block))
            return plain(*args, **kwargs) if result is None else result

        return function

    return register


def true_part(position: int, *dims: int) -> Extent | None:
    """The true elements of some merged dimensions of the current op's argument, if it is padded."""
    axes_of = context.current().axes_of
    axis = sizes.merged(f for dim in dims for f in axes_of(position)[dim]) if axes_of else ()
    if not sizes.is_padded(axis):
        return None
    return Extent(sizes.size_product(axis).true, sizes.true_slots(axis) if axis[1:] else None)


def is_top_level() -> bool:
    """A nested graph may be differentiated or vmapped, which a custom call cannot be."""
    return context.current().node.graph is context.current().graph


def _kernel_or_xla(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs) if is_top_level() else None
    return without_kernel(*args, **kwargs) if result is None else result


def without_kernel(*args: Any, **kwargs: Any) -> Any:
    """Lower the current op as the plain CPU target does."""
    op = context.current().node.target
    portable: Any = registry.rule_for(op)
    return CPU.replacements.get(op, portable.function)(*args, **kwargs)


def takes(*arrays: Array | None) -> bool:
    """Whether all that are given hold floats that a kernel reads, and are not empty."""
    return all(x.dtype in FLOATS and x.size and x.ndim for x in arrays if x is not None)


def is_worth(work: int) -> bool:
    return work >= MIN_WORK


def is_large(x: Array) -> bool:
    return x.size >= MIN_ELEMENTS


def is_along_rows(x: Array, dim: int) -> bool:
    return takes(x) and is_large(x) and dim % x.ndim == x.ndim - 1


def stored(x: Array) -> Array:
    """`x` before any widening, if a kernel can read that."""
    return narrow if takes(narrow := narrowest(x)) else x


def eager_strides(position: int) -> list[int]:
    """The strides that an argument of the current op has in eager: the best guess at XLA's."""
    example = nodes.example(context.current().node.args[position])
    return [symints.size_hint(stride) for stride in example.stride()]
