"""What ran where, summed over all devices."""

import dataclasses as _dataclasses

from dynamo_xla import counters as _counters
from dynamo_xla.runtime import executor as _executor

__all__ = ["report", "reset", "snapshot"]

_FIELDS = [field.name for field in _dataclasses.fields(_counters.Counters)]


def _all_counters() -> list[_counters.Counters]:
    return [_counters.eager, *(each.counters for each in _executor.started())]


def snapshot() -> _counters.Counters:
    """A copy of the counts since the last `reset()`."""
    total = _counters.Counters()
    for counters in _all_counters():
        for name in _FIELDS:
            value = getattr(counters, name)
            value = value.copy() if name == "fallbacks" else value  # other threads may be counting
            setattr(total, name, getattr(total, name) + value)
    return total


def reset() -> None:
    for counters in _all_counters():
        fresh = _counters.Counters()
        for name in _FIELDS:
            setattr(counters, name, getattr(fresh, name))


def report() -> str:
    """The snapshot as text, with timings."""
    now = snapshot()
    lines = [
        f"Compiles:     {now.compiles} ({now.lowering_seconds:.3f} s lowering, "
        f"{now.compile_seconds:.3f} s in XLA)",
        f"Disk hits:    {now.disk_hits}",
        f"Executions:   {now.executions} ({now.execute_seconds:.3f} s)",
        f"Bytes copied: {now.bytes_copied}",
        f"Fallbacks:    {now.fallbacks.total()}",
    ]
    return "\n".join(lines + [f"  {name}: {count}" for name, count in now.fallbacks.most_common()])
