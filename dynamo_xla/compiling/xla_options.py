"""XLA's options. They are experimental and change between versions, so each is probed."""

import functools
from typing import Any

import jax
import jaxlib.version
import numpy as np

from dynamo_xla.compat import versions
from dynamo_xla.devices import Device
from dynamo_xla.errors import warn_once
from dynamo_xla.lowering.targets import target_for

_collective_timeout: dict[str, int] = {}


def set_collective_timeout(seconds: int) -> None:
    _collective_timeout["xla_cpu_collective_timeout_seconds"] = seconds


def wanted(device: Device) -> dict[str, Any]:
    return target_for(device.platform).compiler_options | _collective_timeout


def accepted(device: Device) -> dict[str, Any]:
    return _accepted(device, *wanted(device).items())


@functools.cache
def _accepted(device: Device, *options: tuple[str, Any]) -> dict[str, Any]:
    if _compiles(device, dict(options)):
        return dict(options)
    refused = [name for name, value in options if not _compiles(device, {name: value})]
    problem = f"jaxlib {jaxlib.version.__version__} refuses XLA's option"
    fix = f"Upgrade dynamo-xla, or run: pip install {versions.tested_requirements()}"
    if needed := [name for name in refused if name in target_for(device.platform).exact_options]:
        raise RuntimeError(f"{problem} {needed[0]}, without which results can be wrong. {fix}")
    for name in refused:
        warn_once(("refused option", name), f"{problem} {name}, so code may be slower. {fix}")
    return {name: value for name, value in options if name not in refused}


def _compiles(device: Device, options: dict[str, Any]) -> bool:
    scalar = jax.ShapeDtypeStruct((), np.int32, sharding=device.sharding)
    try:
        jax.jit(lambda x: jax.lax.optimization_barrier(x + 1)).lower(scalar).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
