"""The op table: one portable rule per ATen overload. A `Target` may put its own in its place."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node

from dynamo_xla.compat import operators

Function = TypeVar("Function", bound=Callable[..., Any])
ALL_SCALARS = ("*",)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    #: Why this node cannot be lowered, or None if it can.
    refuses: Callable[[Node], str | None] | None = None
    #: Scalar arguments, by schema name, that may arrive as 0-d arrays at run time.
    runtime: tuple[str, ...] = ()
    #: A rule from outside this package: its results are checked, never cast.
    external: bool = False
    #: Each element of the result depends only on the same element of each broadcast operand.
    pointwise: bool = False
    #: What it lowers to does not follow from the node, so only its StableHLO identifies a program.
    runs_users_code: bool = False


_built_in: dict[Any, Rule] = {}
_by_name: dict[str, Rule] = {}
_external: dict[Any, Rule] = {}
_decompositions: dict[Any, Callable[..., Any]] = {}
_decompositions_by_name: dict[str, Callable[..., Any]] = {}
_revision = 0


#: The ops that have a rule here, but that this torch lacks.
skipped: set[str] = set()


class OpName:
    """An op by its path below `torch.ops`. Not every supported torch has every op."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, part: str) -> "OpName":
        return OpName(f"{self._path}.{part}")

    def resolved(self) -> list[Any]:
        try:
            return [operator.attrgetter(self._path)(torch.ops)]
        except AttributeError:
            skipped.add(self._path)
            return []


def overloads(ops: Iterable[Any]) -> list[Any]:
    """Expand ops to overloads. A packet stands for its functional ones."""
    present = [x for op in ops for x in (op.resolved() if isinstance(op, OpName) else [op])]
    return [
        overload
        for op in present
        for overload in operators.overloads_of(op)
        if not isinstance(op, operators.OpOverloadPacket)
        or operators.is_functional_kernel(overload)
    ]


def _add(table: dict[Any, Any], ops: Iterable[Any], entry: Any) -> None:
    for op in overloads(ops):
        if op in _built_in or op in _decompositions:
            raise ValueError(f"{op} already has a rule")
        table[op] = entry


def lowers(
    *ops: Any,
    refuses: Callable[[Node], str | None] | None = None,
    runtime: tuple[str, ...] = (),
    pointwise: bool = False,
    runs_users_code: bool = False,
) -> Callable[[Function], Function]:
    """Register a function of JAX arrays, in the op's own signature, as its rule."""

    def register(function: Function) -> Function:
        _add(
            _built_in,
            ops,
            Rule(function, refuses, runtime, pointwise=pointwise, runs_users_code=runs_users_code),
        )
        return function

    return register


def lowers_by_name(*names: str) -> Callable[[Function], Function]:
    """Register the rule of an op that another library defines, whenever that is imported."""

    def register(function: Function) -> Function:
        _by_name.update(dict.fromkeys(names, Rule(function)))
        return function

    return register


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Register a function of torch tensors that defines an op in terms of others."""

    def register(function: Function) -> Function:
        _add(_decompositions, ops, function)
        return function

    return register


def decomposes_by_name(*names: str) -> Callable[[Function], Function]:
    """`decomposes` for ops that another library defines."""

    def register(function: Function) -> Function:
        _decompositions_by_name.update(dict.fromkeys(names, function))
        return function

    return register


def add_external(op: Any, rule: Rule) -> None:
    global _revision
    _external.update(dict.fromkeys(overloads([op]), rule))
    _revision += 1


def revision() -> int:
    """A number that changes whenever the op table does."""
    return _revision


def has_external_rules() -> bool:
    return bool(_external)


def rule_for(op: Any) -> Rule | None:
    return _external.get(op) or _built_in.get(op) or _by_name.get(str(op))


def built_in_rules() -> dict[Any, Rule]:
    return dict(_built_in)


def own_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_decompositions)


def own_decomposition_for(op: Any) -> Callable[..., Any] | None:
    return _decompositions.get(op) or _decompositions_by_name.get(str(op))


def decomposition_for(op: Any) -> Callable[..., Any] | None:
    return own_decomposition_for(op) or operators.torch_decomposition(op)
