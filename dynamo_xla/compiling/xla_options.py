"""XLA's options. They are experimental and change between versions, so each is probed."""

import functools
from typing import Any

import jax
import numpy as np

from dynamo_xla.compat import pjrt

_EVERY_PLATFORM: dict[str, Any] = {
    # Round 16-bit intermediates where eager does.
    "xla_allow_excess_precision": False,
}
_CPU: dict[str, Any] = {
    "xla_cpu_enable_fast_min_max": False,
    # Products and reductions go to YNNPACK one by one. Its other kinds of fusion are slower.
    # Its reductions drop NaN in max and min, and skip roundings: the rules guard against both.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    # Barriers then also stop fusion, which would compute a cache's update twice, and copy it.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Scratch memory is allocated, and faulted in, on every call. This order needs far less.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Finds an order in which weights can be updated without first being copied.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}


def set_collective_timeout(seconds: int) -> None:
    _CPU["xla_cpu_collective_timeout_seconds"] = seconds
    accepted.cache_clear()


def wanted(platform: str) -> dict[str, Any]:
    return _EVERY_PLATFORM | (_CPU if platform == "cpu" else {})


@functools.cache
def accepted(device: pjrt.Device) -> dict[str, Any]:
    options = wanted(device.platform)
    if _compiles(device, options):
        return options
    return {name: value for name, value in options.items() if _compiles(device, {name: value})}


def _compiles(device: pjrt.Device, options: dict[str, Any]) -> bool:
    scalar = jax.ShapeDtypeStruct((), np.int32, sharding=jax.sharding.SingleDeviceSharding(device))
    try:
        jax.jit(lambda x: jax.lax.optimization_barrier(x + 1)).lower(scalar).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
