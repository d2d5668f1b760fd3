"""The options `in_specs` and `param_specs`: from an input's name to how it is sharded."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dynamo_xla.frontend.options import Options

#: Ends the name of an optimizer's state, after the name of its parameter.
STATE_SUFFIX = " (optimizer state)"
_MAX_NAMES_SHOWN = 12


def require_matches(options: Options, inputs: Sequence[Any]) -> None:
    for option, is_weight in (("param_specs", True), ("in_specs", False)):
        names = [each.name for each in inputs if each.is_weight == is_weight]
        names = [name for name in names if not name.endswith((STATE_SUFFIX, ")"))]
        for pattern in getattr(options, option) or {}:
            if not any(_matches(name, pattern) for name in names):
                shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (
                    len(names) > _MAX_NAMES_SHOWN
                )
                raise ValueError(f"{option}[{pattern!r}] matches nothing. The names are: {shown}.")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def spec_for(options: Options, name: str, shape: Sequence[int], is_weight: bool) -> Sequence[Any]:
    """An input's PartitionSpec, by the first pattern that matches its name.

    The default is replicated.
    """
    specs: Mapping[str, Any] = (options.param_specs if is_weight else options.in_specs) or {}
    owner = name.removesuffix(STATE_SUFFIX)
    spec = next((tuple(s) for pattern, s in specs.items() if _matches(owner, pattern)), ())
    if owner != name:  # state may lack some of its parameter's dimensions
        spec = tuple(axes if size > 1 else None for axes, size in zip(spec, shape, strict=False))
    if len(spec) > len(shape):
        raise ValueError(
            f"The spec {spec} for {name} has more entries than its shape {list(shape)}."
        )
    mesh: Any = options.mesh
    for dim, entry in enumerate(spec):
        axes = () if entry is None else (entry,) if isinstance(entry, str) else entry
        if unknown := [axis for axis in axes if axis not in mesh.shape]:
            raise ValueError(f"The spec for {name} names {unknown}; the mesh has {[*mesh.shape]}.")
        devices = math.prod(mesh.shape[axis] for axis in axes)
        if shape[dim] % devices:
            raise ValueError(
                f"Dimension {dim} of {name} has size {shape[dim]}, which the {devices} devices of "
                f"mesh axis {entry!r} do not divide. Pad it, or shard another dimension."
            )
    return spec
