"""What ran where, summed over all devices."""

import copy
import dataclasses
from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Counters:
    """Counts and timings since the last `reset()`."""

    #: Programs compiled by XLA.
    compiles: int = 0
    executions: int = 0
    #: Executables loaded from the disk cache instead of being compiled.
    disk_hits: int = 0
    #: Bytes of tensors that could not cross between torch and XLA without a copy.
    bytes_copied: int = 0
    #: Calls that ran in eager, by op name.
    fallbacks: Counter[str] = field(default_factory=Counter)
    #: The wait: in Dynamo and AOTAutograd, making StableHLO, in XLA and LLVM, and reading the disk.
    tracing_seconds: float = 0.0
    lowering_seconds: float = 0.0
    compile_seconds: float = 0.0
    loading_seconds: float = 0.0
    execute_seconds: float = 0.0

    def waits(self) -> str:
        return (
            f"{self.tracing_seconds:.3f} s tracing, {self.lowering_seconds:.3f} s lowering, "
            f"{self.compile_seconds:.3f} s compiling, {self.loading_seconds:.3f} s loading"
        )


total = Counters()


__all__ = ["report", "reset", "snapshot"]


def snapshot() -> Counters:
    """A copy of the counts since the last `reset()`."""
    return dataclasses.replace(total, fallbacks=copy.copy(total.fallbacks))


def reset() -> None:
    fresh = Counters()
    for each in dataclasses.fields(fresh):
        setattr(total, each.name, getattr(fresh, each.name))


def report() -> str:
    """The snapshot as text, with timings."""
    now = snapshot()
    lines = [
        f"Compiles:     {now.compiles}",
        f"Disk hits:    {now.disk_hits}",
        f"Waited:       {now.waits()}",
        f"Executions:   {now.executions} ({now.execute_seconds:.3f} s)",
        f"Bytes copied: {now.bytes_copied}",
        f"Fallbacks:    {now.fallbacks.total()}",
    ]
    return "\n".join(lines + [f"  {name}: {count}" for name, count in now.fallbacks.most_common()])
