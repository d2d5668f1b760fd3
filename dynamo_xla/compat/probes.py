"""Checking that the installed torch and JAX have what the rest of `compat` uses."""

import ast
import importlib
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from dynamo_xla.compat import versions
from dynamo_xla.errors import XlaWarning

_LIBRARIES = ("torch", "jax", "jaxlib")
#: For what a name alone does not show: a function here that tries it, and what is lost without.
BEHAVIOURS = {
    "storages.can_move_memory": "outputs, updated tensors and checkpoint weights are all copied",
    "pjrt.can_share_host_memory": "every input is copied on every call, or no call works",
    "capturing.can_patch_dynamo": "no training step can be captured whole",
}


def names_used() -> set[str]:
    """The names in torch and JAX that `compat` spells out. Optional ones go through `getattr`."""
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("*.py"))
    found = {name for source in sources for name in _dotted_names(ast.parse(source))}
    return {name for name in found if name.partition(".")[0] in _LIBRARIES}


def _dotted_names(tree: ast.AST) -> Iterator[str]:
    meanings = {library: library for library in _LIBRARIES}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            meanings |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    yield from meanings.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            first, *rest = ast.unparse(node).split(".")
            if first in meanings and all(part.isidentifier() for part in rest):
                yield ".".join([meanings[first], *rest])


def exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def holds(behaviour: str) -> bool:
    module, function = behaviour.split(".")
    try:
        return getattr(importlib.import_module(f"dynamo_xla.compat.{module}"), function)()
    except Exception:  # on an unknown version, any error is an answer
        return False


def missing() -> list[str]:
    names = [f"{name} is gone" for name in sorted(names_used()) if not exists(name)]
    failed = [f"{each} fails, so {loss}" for each, loss in BEHAVIOURS.items() if not holds(each)]
    return names + failed


def report_on_untested_versions() -> None:
    if (newer := versions.untested()) and (problems := missing()):
        listed = "".join(f"\n  {problem}" for problem in problems)
        warnings.warn(
            f"dynamo-xla has not been tested on {' and '.join(newer)}, where:{listed}\n"
            f"Upgrade dynamo-xla, or run: pip install {versions.tested_requirements()}",
            XlaWarning,
            stacklevel=2,
        )
