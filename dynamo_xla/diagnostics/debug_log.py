"""The log that `DYNAMO_XLA_DEBUG_LEVEL` turns on. Importing this makes it listen."""

import logging
import sys
from typing import Any

from dynamo_xla import environment, metrics
from dynamo_xla.diagnostics.analysis import analysis, facts_of
from dynamo_xla.executable import Executable
from dynamo_xla.graph import events
from dynamo_xla.graph.segment import Call, Segment

log = logging.getLogger("dynamo_xla")


def _level() -> int:
    """Read the debug level, and start or stop listening to executions to match it."""
    level = environment.integer(0, "DYNAMO_XLA_DEBUG_LEVEL", "PT_XLA_DEBUG_LEVEL")
    if (level >= 2) != (_executing in events.executing):
        (events.executing.append if level >= 2 else events.executing.remove)(_executing)
    return level


def _emit(text: str) -> None:
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stderr))
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.info("%s", text)


def _compiled(segment: Segment, executable: Executable, change: str | None, sizes: Any) -> None:
    if _level() < 1:
        return
    memory = executable.loaded.get_compiled_memory_stats()
    used = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    extra = {
        "What changed": change,
        "Sizes": "; ".join(map(str, sizes)),
        "Time": f"{executable.seconds:.3f} s" + " (from the disk cache)" * executable.from_disk,
        "Waited so far": metrics.snapshot().waits(),
        "Memory": "{:,} bytes of inputs, {:,} of outputs, {:,} of scratch".format(*used),
    }
    _emit(analysis("Compilation Analysis", facts_of(segment) | extra))


def _executing(segment: Segment, executable: Executable, call: Call) -> None:
    sizes = "; ".join(map(str, segment.padded_sizes(call)))
    _emit(analysis("Execution Analysis", facts_of(segment) | {"Sizes": sizes}))


events.starting.append(_level)
events.compiled.append(_compiled)
