"""A program that has yet to be lowered."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from dynamo_xla.executable import Description, Executable, Signature


@dataclass(frozen=True)
class Source:
    name: str
    signature: Signature
    #: From the arguments of the calling convention to its results, and to what those are.
    function: Callable[..., tuple[Sequence[jax.Array], Description]]
    #: Determines the program. Gives None if only its StableHLO does.
    identity: Callable[[], object | None]
    input_names: Sequence[str] = ()
    #: Executables of the same function, by `Description.program`.
    siblings: MutableMapping[str, Executable] = field(default_factory=dict)
    #: One for each argument, for a program over several devices.
    shardings: Sequence[Any] | None = None
    #: With this, every process runs the program on its own arguments; collectives connect them.
    processes: jax.sharding.Mesh | None = None
