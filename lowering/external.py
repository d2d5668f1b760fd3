"""Rules from outside this package: a user's own, and torch-xla2's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from dynamo_xla.compat import operators
from dynamo_xla.lowering import context, nodes, registry
from dynamo_xla.lowering.registry import Function, Rule


def register_lowering(op: Any) -> Callable[[Function], Function]:
    """Decorate a function of JAX arrays as the rule for an ATen or `torch.library` op.

    It takes the op's arguments, with arrays for tensors, and returns arrays of the op's shapes
    and dtypes. It replaces any built-in rule, in graphs that are compiled from now on.
    """
    overloads = operators.overloads_of(op)
    if not all(isinstance(overload, operators.OpOverload) for overload in overloads):
        raise TypeError(
            f"register_lowering takes an operator, such as torch.ops.aten.sin.default or the "
            f"result of torch.library.custom_op, not {op!r}."
        )
    if all(map(operators.is_mutable, overloads)):
        raise ValueError(
            f"{op} writes to its inputs. Give the rule to an op that returns a result."
        )

    def register(function: Function) -> Function:
        registry.add_external(op, Rule(function, external=True))
        return function

    return register


def use_torch_xla2(*, prefer: bool = False) -> int:
    """Let torch-xla2's op table serve the ops that have no rule or decomposition here.

    With `prefer`, it serves every op that it knows. Returns the number of overloads taken.
    Its rules are less exact than ours and check no indices, which is why this is opt-in.
    """
    from dynamo_xla.compat import xla2

    taken = 0
    for op, function in xla2.jax_rules():
        if _has_fixed_result(op) and (
            prefer or not (registry.rule_for(op) or registry.decomposition_for(op))
        ):
            registry.add_external(
                op, Rule(functools.partial(_with_eager_dtypes, function), external=True)
            )
            taken += 1
    return taken


def _has_fixed_result(op: Any) -> bool:
    """Whether an op is neither random nor of a data-dependent shape.

    torch-xla2's random rules ignore torch's seed.
    """
    tags = torch.Tag
    unfit = {tags.nondeterministic_seeded, tags.dynamic_output_shape, tags.data_dependent_output}
    return operators.is_functional_kernel(op) and not unfit & set(op.tags)


def _with_eager_dtypes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Cast the results of a torch-xla2 rule, which follow JAX's type promotion."""
    results, structure = jax.tree.flatten(function(*args, **kwargs))
    count = len(nodes.tensors_in(nodes.example(context.current().node)))
    cast = [jax.numpy.asarray(r, context.result_dtype(i)) for i, r in enumerate(results[:count])]
    return jax.tree.unflatten(structure, cast + results[count:])
