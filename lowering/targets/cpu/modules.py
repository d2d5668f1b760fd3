"""Finding ops in a StableHLO module."""

from collections.abc import Callable

from jax.extend.mlir import ir


def ops_in(parent: ir.Operation, is_wanted: Callable[[ir.Operation], bool]) -> list[ir.Operation]:
    """The wanted ops inside `parent`, at any depth, but not in the functions that it calls."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if is_wanted(op):
            found.append(op)
        return ir.WalkResult.ADVANCE

    parent.walk(visit)
    return found


def ops_named(parent: ir.Operation, name: str) -> list[ir.Operation]:
    return ops_in(parent, lambda op: op.name == name)


def maker_of(result: ir.Value) -> ir.Operation:
    return ir.OpResult(result).owner.operation


def is_made_by(value: ir.Value, names: set[str]) -> bool:
    return not isinstance(value.owner, ir.Block) and maker_of(value).name in names
