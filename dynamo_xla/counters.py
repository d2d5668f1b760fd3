"""What ran where, over all devices."""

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
    lowering_seconds: float = 0.0
    compile_seconds: float = 0.0
    execute_seconds: float = 0.0


total = Counters()
