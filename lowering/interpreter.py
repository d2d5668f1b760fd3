"""Running an ATen graph on JAX arrays, one rule per node."""

import contextlib
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import operators, pytree, symints
from dynamo_xla.dtypes import TO_NUMPY, TO_TORCH, numpy_copy
from dynamo_xla.errors import LoweringError
from dynamo_xla.lowering import (
    context,
    eager_checks,
    expansion,
    nodes,
    registry,
    size_arithmetic,
    support,
    symbolic,
)
from dynamo_xla.lowering.promotion import cast, is_float
from dynamo_xla.user_code import SourceLine

aten = torch.ops.aten


def run_graph(graph: Graph, inputs: Sequence[Any], *, top_level: bool = False) -> Any:
    return OnArrays(graph, top_level).run_traced(inputs)


class OnArrays(nodes.GraphInterpreter):
    def __init__(self, graph: Graph, top_level: bool) -> None:
        super().__init__(graph)
        self._positions = {node: index for index, node in enumerate(graph.nodes) if top_level}

    def run_traced(self, inputs: Sequence[Any]) -> Any:
        trace = context.current()
        outer = trace.node, trace.values
        trace.values = self.env
        try:
            return self.run(*inputs, initial_env=trace.values, enable_io_processing=False)
        finally:
            trace.node, trace.values = outer

    def run_node(self, node: Node) -> Any:
        trace = context.current()
        if node.op != "call_function":
            value = _constant(super().run_node(node))
        elif (position := self._positions.get(node)) is not None:
            trace.position = position
            trace.seed, trace.draw = trace.seeds.get(node), 0
            value = _run_located(self.lower, node)
        else:
            value = self.lower(node)
        _learn_sizes(nodes.example(node), value, trace.sizes)
        return value

    def lower(self, node: Node) -> Any:
        context.current().node = node
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.env.__getitem__)
        return (lower_op if support.is_tensor_op(node) else _run_plumbing)(node, args, kwargs)


def _constant(value: Any) -> Any:
    return jnp.asarray(numpy_copy(value)) if isinstance(value, torch.Tensor) else value


def _learn_sizes(example: Any, value: Any, sizes: dict[Any, Any]) -> None:
    if isinstance(example, torch.SymInt) and not isinstance(value, jax.Array):
        sizes[symints.symbolic_expr(example)] = value
    elif isinstance(example, torch.Tensor) and value is not None:
        for size, actual in zip(example.shape, value.shape, strict=True):
            if isinstance(size, torch.SymInt):
                sizes[symints.symbolic_expr(size)] = actual


def _run_located(lower: Callable[[Node], Any], node: Node) -> Any:
    """Run a node under the user's line, which names it in StableHLO and in errors."""
    if nodes.is_getitem(node):
        return lower(node)
    line, name = nodes.line_of(node), nodes.op_name(node)
    try:
        with jax.named_scope(name):
            return _frame_at(line)(lower, node) if line else lower(node)
    except Exception as error:
        where = f"\n  {line}" if line else ""
        raise LoweringError(f"Lowering {name} failed: {error}{where}") from error


@functools.lru_cache(maxsize=1024)
def _frame_at(line: SourceLine) -> Callable[..., Any]:
    """A call that seems to be made from the user's line. JAX takes locations from the stack."""
    call = (lambda function, node: function(node)).__code__
    moved = call.replace(
        co_filename=line.file,
        co_firstlineno=line.line,
        co_name=line.function,
        co_qualname=line.function,
    )
    return types.FunctionType(moved, {})


def rule_here(op: Any) -> registry.Rule | None:
    """An op's rule on the current target: the target's replacement, or else the portable one."""
    rule, replacements = registry.rule_for(op), context.current().target.replacements
    own = replacements.get(op) or replacements.get(str(op))
    return dataclasses.replace(rule, function=own) if rule and own and not rule.external else rule


def lower_op(node: Node, args: Any, kwargs: Any) -> Any:
    example, rule = nodes.example(node), rule_here(node.target)
    if rule is not None and rule.external:
        return _checked(rule.function(*args, **kwargs), example)
    _check_scalars(node, args, kwargs)
    if is_empty(node):
        return jnp.zeros(context.result_shape(), TO_NUMPY[example.dtype])
    if rule is None:
        return cast_like(_run_expansion(node.target, args, kwargs), example)
    return apply_rule(node, rule, args, kwargs)


def _check_scalars(node: Node, args: Any, kwargs: Any) -> None:
    """Raise as eager does when a number that changes between calls does not fit the tensor."""
    for name, low, high in eager_checks.changing_scalars(node):
        value = cast(operators.by_name(node.target, args, kwargs)[name], np.float64)
        fits = ((low <= value) & (value <= high)) | (
            is_float(context.result_dtype()) & ~jnp.isfinite(value)
        )
        context.check(
            fits, RuntimeError, f"{name} does not fit {context.result_dtype()} without overflow"
        )


@context.building_block
def apply_rule(node: Node, rule: registry.Rule, args: Any, kwargs: Any) -> Any:
    """Call a rule, and cast its results. A target replaces this to run passes around every rule."""
    return cast_like(rule.function(*args, **kwargs), nodes.example(node))


def is_empty(node: Node) -> bool:
    example, sizes = nodes.example(node), context.current().sizes
    if not isinstance(example, torch.Tensor):
        return False
    exprs = [symints.symbolic_expr(s) for s in example.shape if isinstance(s, torch.SymInt)]
    return all(symbolic.can_evaluate(e, sizes) for e in exprs) and 0 in context.result_shape()


def _run_plumbing(node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if target is aten.sym_size.int:
        return args[0].shape[args[1]]
    if target is aten.sym_numel.default:
        return math.prod(args[0].shape)
    if nodes.is_getitem(node):
        return args[0][args[1]]
    example = nodes.example(node)
    sizes, given = context.current().sizes, jax.tree.leaves(args)
    if support.is_size_query(node):
        return symbolic.size_value(example, sizes)
    if isinstance(example, torch.SymInt):
        # An exported size that is no ratio of integers, such as a root, can still be a value.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return symbolic.size_value(example, sizes)
    if any(map(size_arithmetic.is_unknown, given)):
        return size_arithmetic.on_arrays(target, args)
    return target(*args, **kwargs)


def _run_expansion(op: Any, args: Any, kwargs: Any) -> Any:
    arrays = []

    def described(value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value
        arrays.append(value)
        return expansion.TensorSpec(value.shape, TO_TORCH[value.dtype])

    args, kwargs = pytree.tree_map(described, expansion.plain_containers((args, kwargs)))
    return run_graph(expansion.expand(op, args, kwargs), arrays)


def cast_like(result: Any, example: Any) -> Any:
    """Give a rule's results eager's dtypes, and hold them to eager's shapes."""
    if isinstance(example, list | tuple):
        return [cast_like(*pair) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor) or result is None:
        return result
    _require_shape(result, example)
    return cast(result, TO_NUMPY[example.dtype])


def _require_shape(result: Any, example: torch.Tensor) -> None:
    sizes = context.current().sizes
    expected = tuple(
        sizes.get(symints.symbolic_expr(size), "?") if isinstance(size, torch.SymInt) else size
        for size in example.shape
    )
    if len(expected) != result.ndim or any(
        isinstance(want, int) and isinstance(got, int) and want != got
        for want, got in zip(expected, result.shape, strict=True)
    ):
        raise ValueError(f"the rule returned shape {result.shape}, but the op gives {expected}")


def _checked(result: Any, example: Any) -> Any:
    """Hold a user's rule to the op's own signature."""
    if isinstance(example, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(example):
            raise ValueError(f"the rule must return {len(example)} arrays")
        return [_checked(*pair) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor):
        return result
    if not hasattr(result, "dtype"):
        raise ValueError(f"the rule returned {type(result).__name__}, not an array")
    _require_shape(result, example)
    if result.dtype != TO_NUMPY[example.dtype]:
        raise ValueError(
            f"the rule returned dtype {result.dtype}, but the op gives {TO_NUMPY[example.dtype]}. "
            "Cast the result with .astype()"
        )
    return jnp.asarray(result)
