"""The faults of XLA that a target steers round. docs/xla-workarounds.md lists them."""

from collections.abc import Callable
from dataclasses import dataclass

from dynamo_xla.compat import versions
from dynamo_xla.lowering.registry import Function


@dataclass(frozen=True)
class Workaround:
    name: str
    #: As `owner/repository#number` on GitHub. None where no report is known.
    report: str | None
    #: The first jaxlib without the fault. None if the newest tested one has it.
    fixed_in: tuple[int, ...] | None

    @property
    def is_needed(self) -> bool:
        """Whether the installed jaxlib has the fault. It goes by version, since a probe for a crash
        would crash.

        Only workarounds that act at compile time ask. A rule's result may be exported, and then run
        on any version.
        """
        return self.fixed_in is None or self.fixed_in > versions.JAXLIB


WORKAROUNDS: dict[str, Workaround] = {}


def workaround(
    *, report: str | None = None, fixed_in: tuple[int, ...] | None = None
) -> Callable[[Function], Function]:
    """List a function as a workaround. tests/test_workarounds.py must show its fault."""

    def register(function: Function) -> Function:
        WORKAROUNDS[function.__name__] = Workaround(function.__name__, report, fixed_in)
        return function

    return register


def is_needed(function: Callable[..., object]) -> bool:
    return WORKAROUNDS[function.__name__].is_needed
