"""What one function has been compiled for, so that a recompile can say what changed."""

import re
import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from dynamo_xla.errors import GraphBreakError, warn_once
from dynamo_xla.layout import Layout

_MANY_COMPILES = 8
_MAX_DIFFERENCES = 4
_MAX_REMEMBERED = 256
_SHAPE_REMEDY = (
    "Sizes share an executable only if Dynamo keeps them symbolic: leave out dynamic=False and "
    "buckets=False, and do not loop over a size in Python."
)
_PINNED_REMEDY = "Give that size fewer values, or use another op there."
_PYTHON_REMEDY = "Move that Python state out of the function, or keep it in a tensor."


class History:
    def __init__(self, name: str, limit: int | None = None, *, quiet: bool = False) -> None:
        self.name, self.limit, self.quiet = name, limit, quiet
        #: Calls that reached a compiled graph or the recompile limit. A skipped frame does neither.
        self.calls = 0
        self.last_change: str | None = None
        self.executables: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        #: Under a limit: the shapes that have an executable of their own.
        self.exact: set[Hashable] = set()
        self._variants: dict[Hashable, bool] = {}
        self._compiles: dict[Hashable, int] = {}
        self._latest: dict[Hashable, Mapping[str, Any]] = {}
        self._is_runaway = self._shapes_differ = False
        self._lock = threading.Lock()

    def has_seen(self, variant: Hashable) -> bool:
        return variant in self._variants

    def record(
        self,
        place: Hashable,
        variant: Hashable,
        inputs: Mapping[str, Any],
        failed_guard: str | None,
        counts_to_limit: bool,
    ) -> str | None:
        """Note a new executable for one piece of the function. Returns what changed."""
        with self._lock:
            before = self._latest.get(place)
            differences = _differences(before, inputs) if before is not None else []
            change = "; ".join(differences[:_MAX_DIFFERENCES]) or failed_guard
            if (
                counts_to_limit
                and self.limit is not None
                and sum(self._variants.values()) >= self.limit
            ):
                raise GraphBreakError(
                    f"{self.name} needs more than max_different_graphs={self.limit} "
                    f"executables: {change or 'a graph break or a fallback splits it'}.\n"
                    "  Make the calls alike, give option buckets fewer sizes, or raise the limit."
                )
            if self.limit is not None or len(self._variants) < _MAX_REMEMBERED:
                self._variants.setdefault(variant, counts_to_limit)
            self._latest[place] = inputs
            # The same guard failing with a new number each time will never settle.
            repeats = change != self.last_change and _wording(change) == _wording(self.last_change)
            self._is_runaway = bool(not differences and change and repeats)
            self._shapes_differ = bool(differences)
            self.last_change = change or self.last_change
        return change

    def warn_of_many(self, place: Hashable, unpadded: str) -> None:
        """Count the executable just recorded. `unpadded` says which sizes could not be padded."""
        count = self._compiles[place] = self._compiles.get(place, 0) + 1
        if (count >= _MANY_COMPILES or self._is_runaway) and not self.quiet:
            self.quiet = True
            remedy = f"{unpadded}. {_PINNED_REMEDY}" if unpadded else _SHAPE_REMEDY
            warn_once(
                self,
                f"{self.name} has been compiled {count} times; the last time because "
                f"{self.last_change}. {remedy if self._shapes_differ else _PYTHON_REMEDY}",
            )


def _wording(change: str | None) -> str:
    return re.sub(r"[\d.]+", "", change or "")


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    found = []
    for name, new in now.items():
        old = before.get(name, new)
        if old == new:
            continue
        if not isinstance(old, Layout) or not isinstance(new, Layout):
            found.append(f"{name} went from {old} to {new}")
        elif old.dtype != new.dtype:
            found.append(f"{name}: dtype went from {old.dtype} to {new.dtype}")
        elif len(old.shape) != len(new.shape):
            found.append(f"{name}: shape went from {list(old.shape)} to {list(new.shape)}")
        elif old.shape != new.shape:
            sizes = enumerate(zip(old.shape, new.shape, strict=True))
            found += [f"{name}: size {d} went from {a} to {b}" for d, (a, b) in sizes if a != b]
        else:
            found.append(f"{name}: strides changed")
    return found
