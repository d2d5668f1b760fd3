"""Padding rules: how each op handles padded dimensions.

A size that a rule leaves out stays exact.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.lowering import registry
from dynamo_xla.lowering.padding.arrays import Padded
from dynamo_xla.lowering.padding.sizes import Axis, Size
from dynamo_xla.lowering.registry import Function

# Dimensions with the same label hold the same positions, and get the same arrangement.
#: This dimension cannot be padded.
EXACT = None
#: The true elements must come first.
ORDERED = "ordered"
#: Any arrangement will do, and no other dimension has to share it.
FREE = "free"
Labels = Sequence[Hashable]


@dataclass(frozen=True, eq=False)
class Operand:
    """One tensor argument of an op, or its first result."""

    node: Node
    example: torch.Tensor

    @property
    def rank(self) -> int:
        return self.example.dim()

    def labels(self, dims: Iterable[int] = (), label: Hashable = EXACT) -> list[Hashable]:
        """Each dimension's number counted from the end, as broadcasting has it; or `label`."""
        special = {dim % max(self.rank, 1) for dim in dims}
        return [label if dim in special else dim - self.rank for dim in range(self.rank)]


@dataclass(frozen=True, eq=False)
class SymbolicNumber:
    """One argument that is a number, but not the same in every call."""

    node: Node | None
    example: Any


class PaddedOp(Protocol):
    """One op while it is lowered. Its operands are arranged and masked as its padding rule asks."""

    result_axes: tuple[Axis, ...]

    def __getitem__(self, operand: Operand) -> Padded: ...

    def __setitem__(self, operand: Operand, array: Array) -> None: ...

    def size(self, number: Any) -> Size:
        """The `Size` of an argument or of a traced size."""

    def true(self, number: Any) -> Any: ...

    def result_size(self, dim: int) -> Size: ...

    def plain(self, **changed: Any) -> Any:
        """The op's own rule, with some arguments replaced by their names in the schema."""


@dataclass
class PaddingRule:
    operands: Mapping[Any, Labels]
    #: The last stands for any that follow.
    results: Sequence[Labels]
    #: Labels along which elements are combined: `identity` replaces the padding there.
    reduced: Collection[Hashable] = ()
    identity: Any = 0
    #: Operands whose padding must pass the op's data checks. If None: all, should it have any.
    checked: Collection[Any] | None = None
    #: Arguments whose numbers the rule gets at the bucket, and those that it gets as they are.
    shapes: Any = ()
    values: Any = ()
    #: Pairs of traced sizes that are equal in any valid call, though tracing has not tied them.
    equal: Iterable[tuple[Any, Any]] = ()
    #: In place of the op's rule. It returns `Padded` for a result with an arrangement of its own.
    lower: Callable[[PaddedOp], Any] | None = None


PaddingRuleFor = Callable[..., PaddingRule | None]
_table: dict[str, PaddingRuleFor] = {}


def padding_rule(*ops: Any) -> Callable[[Function], Function]:
    """Register a function of the op's result and then all its arguments, in the schema's order.

    An op that another library defines is given by its name.
    """

    def register(function: Function) -> Function:
        for op in ops:
            for name in [op] if isinstance(op, str) else map(str, registry.overloads([op])):
                if _table.setdefault(name, function) is not function:
                    raise ValueError(f"{name} already has a treatment")
        return function

    return register


def padding_rule_for(op: Any) -> PaddingRuleFor | None:
    return _table.get(str(op))


def leaves(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item, kind)]
    return [tree] if isinstance(tree, kind) else []


def traced(argument: Any) -> Any:
    """An argument with the traced value in place of each `SymbolicNumber`."""
    if isinstance(argument, list | tuple):
        return [*map(traced, argument)]
    return argument.example if isinstance(argument, SymbolicNumber) else argument


def broadcasting(result: Operand, *arguments: Any, **rest: Any) -> PaddingRule:
    """Each element of the result depends on the same element of each operand alone."""
    operands = {x: x.labels() for x in leaves(arguments, Operand)}
    return PaddingRule(operands, [result.labels()], **rest)
