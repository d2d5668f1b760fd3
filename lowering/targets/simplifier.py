"""Keeping XLA's algebraic simplifier from changing results, on every platform.

It treats floats as real numbers and integers as unbounded. Switching it off is slow, so values
are hidden from it just where one op could be merged with another.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.lowering import context, interpreter, nodes, promotion, support
from dynamo_xla.lowering.ops import arithmetic, unary
from dynamo_xla.lowering.ops.common import across
from dynamo_xla.lowering.promotion import cast, is_complex, is_exact
from dynamo_xla.lowering.registry import Rule
from dynamo_xla.lowering.target import Target
from dynamo_xla.lowering.workaround import workaround

#: A note on a rule's result: it is known at compile time; or it may end in an op that merges.
_CONSTANT, _MERGEABLE = "constant", "mergeable"
_SUMS = {"add", "sub", "rsub"}
#: No rewrite joins their results with what reads them.
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}
#: Pointwise ops that take part in no inexact rewrite as the second of two.
_NEVER_MERGED = {
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "where", "masked_fill", "neg"),
    *("relu", "threshold_backward", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"),
    *("hardtanh", "_to_copy", "convert_element_type"),
}


def opaque(x: Array) -> Array:
    """`x`, at no cost, but the simplifier cannot see how it was made."""
    if is_complex(x.dtype):
        return lax.optimization_barrier(x)
    bits = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, bits.nexp, bits.nmant)


def is_constant(value: Any) -> bool:
    return not isinstance(value, jax.Array) or bool(context.noted(value, _CONSTANT))


def note_opaque(value: Array) -> None:
    """Say that the simplifier cannot see how a rule's result was made."""
    context.note(value, _MERGEABLE, False)


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _arrays(tree: Any) -> list[Array]:
    if isinstance(tree, list | tuple):
        return [array for item in tree for array in _arrays(item)]
    return [tree] if isinstance(tree, jax.Array) else []


@workaround(fixed_in=(0, 12, 1))
def operands_hidden_from_algebra(node: Node, args: Any) -> Any:
    """Hide a rule's operands.

    `log(exp(x))` and `(x + c) - c` would become `x`, without overflow or rounding.
    """
    name = _name(node)
    if name in _NEVER_MERGED or (name in _SUMS and not any(map(is_constant, args[:2]))):
        return args

    def hidden(value: Any) -> Any:
        may_merge = isinstance(value, jax.Array) and context.noted(value, _MERGEABLE)
        is_inexact = may_merge and jnp.issubdtype(value.dtype, jnp.inexact)
        if not is_inexact:
            return value
        result = across(opaque, [value])
        context.note(result, _CONSTANT, is_constant(value))
        return result

    # One object for equal operands, so that a square stays one.
    replaced = {id(value): hidden(value) for value in args}
    return tuple(replaced[id(value)] for value in args)


def remember(node: Node, args: Any, result: Any) -> None:
    """Note what the simplifier could know of a rule's results."""
    name, operands = _name(node), _arrays(args)
    takes_only_a_shape = name.startswith(("new_", "fill", "zero")) or name.endswith("_like")
    is_known = all(
        map(is_constant, operands[takes_only_a_shape:])
    ) and not support.draws_random_numbers(node)
    if name in _SUMS:
        is_mergeable = any(map(is_constant, args[:2])) or "alpha" in node.kwargs
    elif nodes.is_view(node) or node.target is torch.ops.aten.clone.default:
        is_mergeable = any(context.noted(x, _MERGEABLE) for x in operands)
    else:
        is_mergeable = name not in _MATMULS
    for array in _arrays(result):
        if all(array is not x for x in operands):
            context.note(array, _CONSTANT, is_known)
            context.note(array, _MERGEABLE, is_mergeable)


@workaround()
def zero_that_is_added(node: Node, args: Any) -> Any:
    """Hide a zero that is added. XLA would drop the addition, although `-0.0 + 0.0` is `0.0`."""
    if _name(node) not in _SUMS or is_exact(context.result_dtype()):
        return args

    def hidden(value: Any) -> Any:
        if isinstance(value, jax.Array):
            if not is_constant(value):
                return value
            if is_complex(value.dtype):
                return opaque(value)
            # Not a barrier on the whole, which would store it. This product is never folded.
            return value * lax.optimization_barrier(jnp.ones((), value.dtype))
        is_zero = isinstance(value, int | float | complex) and value == 0
        dtype = np.complex64 if is_complex(context.result_dtype()) else np.float32
        return lax.optimization_barrier(cast(value, dtype)) if is_zero else value

    return *map(hidden, args[:2]), *args[2:]


@workaround()
def mask_that_multiplies(x: Array) -> Array:
    """Hide a converted bool. XLA would turn a product with it into a select, which drops NaN."""
    return opaque(x)


@workaround(fixed_in=(0, 11, 2))
def multiply_with_wraparound(x: Array, y: Array) -> Array:
    """Multiply integers as unsigned. XLA assumes that a square is never negative."""
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        return x * y
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    return (x.astype(unsigned) * y.astype(unsigned)).astype(x.dtype)


@workaround(fixed_in=(0, 11, 2))
def abs_with_wraparound(x: Array) -> Array:
    """An integer's abs as a select.

    XLA assumes that even that of the lowest integer is not negative.
    """
    return jnp.where(x < 0, -x, x) if jnp.issubdtype(x.dtype, jnp.signedinteger) else jnp.abs(x)


@workaround()
def division_without_reciprocal(x: Array, y: Array) -> Array:
    """Divide exactly. XLA would multiply by the reciprocal of a constant or a broadcast."""
    # XLA cannot see that this choice always falls on `y`.
    never = x == lax.optimization_barrier(jnp.full((), np.nan, jnp.result_type(x, y)))
    return x / jnp.where(never, x, y)


@workaround(fixed_in=(0, 11, 2))
def atan2_of_zeros(y: Array, x: Array) -> Array:
    """atan2 with (0, 0) as a special case. XLA gives NaN where it can prove that both are zero."""
    on_the_axis = jnp.copysign(jnp.where(jnp.signbit(x), math.pi, jnp.zeros_like(x)), y)
    return jnp.where((y == 0) & (x == 0), on_the_axis, jnp.arctan2(y, x))


def convert(x: Array, dtype: np.dtype) -> Array:
    if x.dtype == np.bool_ and not is_exact(dtype):
        return mask_that_multiplies(lax.convert_element_type(x, dtype))
    return context.portable_form(promotion.convert)(x, dtype)


def hidden_operands(node: Node, rule: Rule, args: Any) -> Any:
    return (
        zero_that_is_added(node, operands_hidden_from_algebra(node, args))
        if rule.pointwise
        else args
    )


def _apply_rule(node: Node, rule: Rule, args: Any, kwargs: Any) -> Any:
    plain = context.portable_form(interpreter.apply_rule)
    result = plain(node, rule, hidden_operands(node, rule, args), kwargs)
    remember(node, (*args, *kwargs.values()), result)
    return result


def protect(target: Target) -> None:
    """Give a finished target these workarounds. Its own forms of the same blocks must call them."""
    blocks: dict[Any, Any] = {
        interpreter.apply_rule: _apply_rule,
        promotion.convert: convert,
        arithmetic.mul: multiply_with_wraparound,
        arithmetic.true_divide: division_without_reciprocal,
        arithmetic.atan2: atan2_of_zeros,
        unary.abs_: abs_with_wraparound,
    }
    for block, form in blocks.items():
        target.replacements.setdefault(block, form)
