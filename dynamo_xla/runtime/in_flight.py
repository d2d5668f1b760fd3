"""The executions that are running now, on any thread."""

import time

from dynamo_xla import devices

#: One item for each. Appending is atomic, so a call takes no lock.
executions: list[None] = []


def sync() -> None:
    """Wait until every device has finished its work."""
    # Calls return only when their results are ready, so this waits for other threads.
    while executions and not devices.forked:
        time.sleep(0.0005)
