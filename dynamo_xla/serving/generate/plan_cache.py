"""Plans on disk, so that a warm start traces nothing.

A trace depends on the model's files, the flags, and the code that ran. The first two are in the
key. The code is known only afterwards, so an entry lists the files of all modules that were loaded.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from dynamo_xla import devices
from dynamo_xla.compiling import disk_cache, loading
from dynamo_xla.devices import Device
from dynamo_xla.integrations.slot_layout import SlotLayout, State
from dynamo_xla.kernels import isa
from dynamo_xla.serving.generate.plan import Plan, Step, StepShape, named_weights
from dynamo_xla.serving.settings import Settings

_KNOWN_CODE = "torch.", "transformers.", "dynamo_xla."
#: Variables that may steer a trace or a compile.
_ENVIRONMENT = "TORCH", "PYTORCH", "TRANSFORMERS", "USE_", "JAX_", "NVIDIA_TF32"


def key_for(model: Any, files: Sequence[Path], settings: Settings, device: Device) -> str | None:
    """None for a model with code of its own, which could depend on anything."""
    classes = [(name, type(part)) for name, part in model.named_modules()]
    if not files or not all(kind.__module__.startswith(_KNOWN_CODE) for _, kind in classes):
        return None
    return disk_cache.key_for(
        (_stamps(files), model.config.to_json_string(use_diff=False), classes),
        [(name, x.shape, x.dtype) for name, x in named_weights(model).items()],
        (settings.slots, settings.context, settings.cache_bytes),
        (device.in_jax.device_kind, device.in_jax.id, devices.cpu_threads, isa.available()),
        (sys.version, transformers.__version__, transformers.__file__),
        sorted(item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT)),
    )


def _stamps(files: Iterable[Any]) -> list[list[Any]]:
    """Each file's name, size and times. No edit can keep the last of those."""

    def stamp(file: Any) -> list[Any]:
        try:
            status = os.stat(file)
        except OSError:
            return [str(file)]
        return [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    return [*map(stamp, files)]


def _loaded_code() -> list[str]:
    """The files of all loaded modules but Python's own, for which its version stands."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    own = sysconfig.get_path("stdlib")
    return sorted(
        {x for x in files if isinstance(x, str) and ("-packages" in x or not x.startswith(own))}
    )


def store(key: str, plan: Plan) -> None:
    description = {
        "code": _stamps(_loaded_code()),
        "layout": plan.layout,
        "vocabulary": plan.vocabulary,
        "steps": [(shape, step.executable.key, step.weights) for shape, step in plan.steps.items()],
    }
    dense = torch.contiguous_format
    constants = {name: x.detach().clone(memory_format=dense) for name, x in plan.constants.items()}
    disk_cache.store(key, description, safetensors.torch.save(constants), disk_cache.STEPS)


def load(key: str, device: Device) -> Plan | None:
    """None if the entry is missing, damaged or stale, or if one of its executables is."""
    if (entry := disk_cache.load(key, disk_cache.STEPS)) is None:
        return None
    description, constants = entry
    if _stamps(file for file, *_ in description["code"]) != description["code"]:
        return None
    steps = {}
    for shape, own_key, weights in description["steps"]:
        if (executable := loading.load(own_key, device)) is None:
            return None
        steps[StepShape(*shape)] = Step(executable, weights)
    states, *sizes = description["layout"]
    layout = SlotLayout([State(*state) for state in states], *sizes)
    return Plan(layout, description["vocabulary"], steps, safetensors.torch.load(constants))
