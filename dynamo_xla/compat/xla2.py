"""torch-xla2's op registry, which it does not publish."""

from collections.abc import Callable, Iterator
from typing import Any

from dynamo_xla.compat import aten


def jax_rules() -> Iterator[tuple[Any, Callable[..., Any]]]:
    try:
        from torch_xla2.ops import jaten, ops_registry  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install dynamo-xla with its `xla2` extra to use torch-xla2's op table."
        ) from error
    for target, entry in ops_registry.all_aten_ops.items():
        if entry.is_jax_function and not entry.needs_env:
            for op in aten.overloads_of(target):
                if isinstance(op, aten.OpOverload):
                    yield op, entry.func
