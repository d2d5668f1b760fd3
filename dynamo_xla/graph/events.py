"""What happens to graphs, told to whoever listens. A listener may raise to stop it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dynamo_xla import metrics
from dynamo_xla.errors import warn_once
from dynamo_xla.graph.fallback_reasons import FallbackReason
from dynamo_xla.runtime.memory import writeback


class Event(list[Callable[..., Any]]):
    """A list of listeners. A hot path first checks that it is not empty."""

    def __call__(self, *facts: Any) -> bool:
        """Tell every listener, and return whether one has answered True."""
        return any([listener(*facts) for listener in tuple(self)])  # noqa: C419  # all must hear

    @contextlib.contextmanager
    def heard_by(self, listener: Callable[..., Any]) -> Iterator[None]:
        """Add a listener for the length of a block, on this thread, ahead of earlier ones."""
        thread = threading.get_ident()

        def on_this_thread(*facts: Any) -> Any:
            return threading.get_ident() == thread and listener(*facts)

        self.insert(0, on_this_thread)
        try:
            yield
        finally:
            self.remove(on_this_thread)


#: A graph is about to be traced, or eager mode switched. No facts.
starting = Event()
#: The `Segment`, its new `Executable`, what has changed since its last one, and its `PaddedSize`s.
compiled = Event()
#: Just before it runs: the `Segment`, its `Executable`, and its `Call`.
executing = Event()
#: The `FallbackReason` that the next execution will end at, or that is happening.
about_to_fall_back = Event()
#: A `FallbackReason`. A listener that answers True reports it in place of the count and warning.
fell_back = Event()
#: The `FallbackReason` for which a training step runs as several graphs.
step_split = Event()
#: The `LoweringError` for which a segment has given up padding. It is always a bug here.
padding_failed = Event()


def record_fallback(fallback: FallbackReason, *, counted: bool = True) -> None:
    """Count and warn that eager is taking over, after syncing stale tensors."""
    writeback.sync_to_host()
    if about_to_fall_back:
        about_to_fall_back(fallback)
    if not (fell_back and fell_back(fallback)) and fallback.op is not None:
        metrics.total.fallbacks[fallback.op] += counted
        warn_once(("fallback", fallback.op), f"{fallback}. {fallback.fix}")
