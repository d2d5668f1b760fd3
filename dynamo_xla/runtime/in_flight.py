"""The executions that are being launched or waited for now, on any thread."""

#: One item for each. Appending is atomic, so a call takes no lock.
executions: list[None] = []
