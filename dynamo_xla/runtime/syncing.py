"""`dynamo_xla.sync`."""

import time

from dynamo_xla import devices
from dynamo_xla.runtime import async_errors, in_flight
from dynamo_xla.runtime.memory import card, writeback


def sync() -> None:
    """Wait for every device, bring back state that has stayed there, and raise a late error."""
    if devices.forked:
        return
    while in_flight.executions:  # those of other threads
        time.sleep(0.0005)
    for each in [*card.in_use.values()]:
        each.wait_for_all()
    writeback.fetch_all()
    async_errors.raise_unread()
