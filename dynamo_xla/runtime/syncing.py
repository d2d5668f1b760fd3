"""`dynamo_xla.sync`."""

import time

from dynamo_xla import devices
from dynamo_xla.runtime import in_flight, late_errors
from dynamo_xla.runtime.memory import ahead, card


def sync() -> None:
    """Wait for every device, bring back state that has stayed there, and raise a late error."""
    if devices.forked:
        return
    while in_flight.executions:  # those of other threads
        time.sleep(0.0005)
    for each in [*card.in_use.values()]:
        each.wait_for_all()
    ahead.fetch_all()
    late_errors.raise_unread()
