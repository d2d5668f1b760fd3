"""On a terminal, a line that says what a long compile is doing."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress, TextColumn

_QUIET_SECONDS = 3.0


class _Display(Progress):
    """Shows the latest stage of any thread, once the first has lasted for a while."""

    def __init__(self) -> None:
        text = TextColumn("dynamo-xla: {task.description} ({task.elapsed:.0f} s)", markup=False)
        untouched = {"redirect_stdout": False, "redirect_stderr": False}
        super().__init__(text, console=Console(stderr=True), transient=True, **untouched)  # type: ignore[arg-type]

    def get_renderables(self) -> Iterable[Any]:
        tasks = self.tasks
        is_long = tasks and (tasks[0].elapsed or 0) >= _QUIET_SECONDS
        yield self.make_tasks_table(tasks[-1:] if is_long else [])


_display: list[_Display] = []
_lock = threading.Lock()


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    with _lock:
        if not _display:
            _display.append(_Display())
            _display[0].start()
        # A name is the user's text: it must not steer the terminal.
        task = _display[0].add_task("".join(filter(str.isprintable, description))[:60])
    try:
        yield
    finally:
        with _lock:
            _display[0].remove_task(task)
            if not _display[0].tasks:
                _display.pop().stop()
