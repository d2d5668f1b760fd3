"""What ran where, summed over all devices."""

import copy as _copy
import dataclasses as _dataclasses

from dynamo_xla import counters as _counters

__all__ = ["report", "reset", "snapshot"]


def snapshot() -> _counters.Counters:
    """A copy of the counts since the last `reset()`."""
    return _dataclasses.replace(_counters.total, fallbacks=_copy.copy(_counters.total.fallbacks))


def reset() -> None:
    fresh = _counters.Counters()
    for field in _dataclasses.fields(fresh):
        setattr(_counters.total, field.name, getattr(fresh, field.name))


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
