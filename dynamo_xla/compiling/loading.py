"""Loading an executable from the disk cache, which needs none of the op table."""

import time

import jax

from dynamo_xla import metrics, waiting
from dynamo_xla.compat import pjrt
from dynamo_xla.compiling import disk_cache, machine_code
from dynamo_xla.devices import Device
from dynamo_xla.executable import Description, Executable


def load(key: str, device: Device) -> Executable | None:
    """None if the entry, or a kernel that it calls, is missing or damaged."""
    started = time.perf_counter()
    with waiting.stage("loading", "an executable"):
        if (entry := disk_cache.load(key)) is None:
            return None
        description = Description.from_json(entry[0])
        if not machine_code.provide(description.kernels):
            return None
        try:
            loaded = pjrt.deserialize(entry[1], device.in_jax)
        except jax.errors.JaxRuntimeError:
            return None  # XLA has its own idea of a compatible machine
    metrics.total.disk_hits += 1
    return Executable(loaded, description, key, time.perf_counter() - started, True, len(entry[1]))
