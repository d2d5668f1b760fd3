"""Operators, their schemas and torch's decompositions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._decomp
import torch._dynamo._trace_wrapped_higher_order_op  # defines flex_lib.zeros_and_scatter
import torch._higher_order_ops.flex_attention
import torch._higher_order_ops.map
import torch._higher_order_ops.scan
import torch._inductor.inductor_prims  # defines prims.fma, which Dynamo puts in graphs
import torch._refs
import torch._refs.fft
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch._higher_order_ops import effects as _effects
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

with_effects = _effects.with_effects


def overloads_of(op: Any) -> list[Any]:
    """The overloads that a packet or a `torch.library.custom_op` stands for."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op]


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def scalar_arguments(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that the schema calls `Scalar`."""
    return tuple(each.name for each in op._schema.arguments if "number" in str(each.type))


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments under their names in the schema."""
    return {**dict(zip(argument_names(op), args, strict=False)), **kwargs}


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def is_functional_kernel(op: OpOverload) -> bool:
    """Whether an overload is a plain one: not `out=`, and not on named dimensions or Python
    numbers.
    """
    schema = op._schema
    in_dispatcher = torch._C._dispatch_has_kernel(op.name())
    return in_dispatcher and not schema.is_mutable and "Dimname" not in str(schema)


def _argument_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    for candidate_name in (name[:-1], f"{name}functional"):
        packet = getattr(torch.ops.aten, candidate_name, None)
        for candidate in overloads_of(packet) if packet is not None else ():
            if not is_mutable(candidate) and _argument_types(candidate) == _argument_types(op):
                return candidate
    return None


def torch_decomposition(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, OpOverload):
        return None
    found = torch._decomp.decomposition_table.get(op)
    if found is None and is_composite(op):
        return op.decompose
    return found


def torch_decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch._decomp.decomposition_table
    return {op: f for op, f in table.items() if isinstance(op, OpOverload) and not is_mutable(op)}


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def fits(op: OpOverload, are_tensors: list[bool], keywords: Any) -> bool:
    """Whether the overload takes tensors and numbers in these positions, and these keywords."""
    arguments = op._schema.arguments
    given, rest = arguments[: len(are_tensors)], arguments[len(are_tensors) :]
    return (
        ["Tensor" in str(a.type) for a in given if not a.kwarg_only] == are_tensors
        and all(a.has_default_value() or a.name in keywords for a in rest)
        and set(keywords) <= {a.name for a in rest}
    )


@functools.cache
def without_out(op: OpOverload) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add.out`."""
    inputs = [str(a.type) for a in op._schema.arguments if not a.is_out]
    matches = (o for o in overloads_of(op.overloadpacket) if _argument_types(o) == inputs)
    return next((o for o in matches if not is_mutable(o)), None)


def in_order(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """All of a call's arguments, defaults included, in the order of the schema."""
    given = by_name(op, args, kwargs)
    return [given.get(each.name, each.default_value) for each in op._schema.arguments]


def with_changes(op: Any, args: Any, kwargs: Any, changed: dict[str, Any]) -> tuple[Any, Any]:
    """A call's arguments, with some replaced by name."""
    if not changed:
        return args, kwargs
    given = by_name(op, args, kwargs) | changed
    positional = [each for each in op._schema.arguments if not each.kwarg_only]
    return [given.pop(each.name, each.default_value) for each in positional], given


@contextlib.contextmanager
def traced_as(kernels: Mapping[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """Replace or remove the Python kernels that tracing takes ops apart with.

    Only tracing reads these tables, and Dynamo lets one thread trace at a time.
    """
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    removed = [(op, k, op.py_kernels.pop(k)) for op in kernels for k in keys if k in op.py_kernels]
    try:
        for op, key, _ in removed:
            op.py_kernels.update({key: kernel} if (kernel := kernels[op]) else {})
            op._dispatch_cache.clear()
        yield
    finally:
        for op, key, kernel in removed:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()


def is_about_contents(error: Exception) -> bool:
    """Whether eager blames the storage around a tensor, or counts that do not add up."""
    words = "out of bounds for storage", "allocated size does not match", "all rows of lengths"
    return any(each in str(error) for each in words)


def is_missing_kernel(error: Exception) -> bool:
    """Whether the dispatcher has no kernel for an op on its tensors' device."""
    return isinstance(error, NotImplementedError) and str(error).startswith("Could not run")
