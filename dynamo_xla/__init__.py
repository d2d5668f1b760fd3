"""A `torch.compile` backend that runs ordinary PyTorch models on XLA.

The names in `__all__` are the public API. Every submodule but `metrics` is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dynamo_xla.errors import GraphBreakError, LoweringError, XlaWarning

if TYPE_CHECKING:
    from dynamo_xla import metrics
    from dynamo_xla.api import compile
    from dynamo_xla.bridge.calling import call_jax
    from dynamo_xla.bridge.extracting import extract_jax
    from dynamo_xla.bundle.plain import export_stablehlo
    from dynamo_xla.bundle.reading import load
    from dynamo_xla.bundle.writing import export
    from dynamo_xla.diagnostics.allow_execution import allow_execution
    from dynamo_xla.diagnostics.explaining import explain
    from dynamo_xla.eager.mode import eager_mode
    from dynamo_xla.frontend.distributed import init_distributed
    from dynamo_xla.integrations.buckets import bucketed
    from dynamo_xla.integrations.generation import compile_generation
    from dynamo_xla.lowering.external import register_lowering, use_torch_xla2
    from dynamo_xla.runtime.launcher import sync
    from dynamo_xla.runtime.staleness import refresh

__all__ = [
    "GraphBreakError",
    "LoweringError",
    "XlaWarning",
    "allow_execution",
    "bucketed",
    "call_jax",
    "compile",
    "compile_generation",
    "eager_mode",
    "explain",
    "export",
    "export_stablehlo",
    "extract_jax",
    "init_distributed",
    "load",
    "metrics",
    "refresh",
    "register_lowering",
    "sync",
    "use_torch_xla2",
]

# Loaded on first use, so that importing the package loads neither torch nor JAX.
_HOMES = {
    "allow_execution": "diagnostics.allow_execution",
    "bucketed": "integrations.buckets",
    "call_jax": "bridge.calling",
    "compile": "api",
    "compile_generation": "integrations.generation",
    "eager_mode": "eager.mode",
    "explain": "diagnostics.explaining",
    "export": "bundle.writing",
    "export_stablehlo": "bundle.plain",
    "extract_jax": "bridge.extracting",
    "init_distributed": "frontend.distributed",
    "load": "bundle.reading",
    "refresh": "runtime.staleness",
    "register_lowering": "lowering.external",
    "sync": "runtime.launcher",
    "use_torch_xla2": "lowering.external",
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return importlib.import_module("dynamo_xla.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module 'dynamo_xla' has no attribute {name!r}")
    importlib.import_module("dynamo_xla.diagnostics.debug_log")  # it listens from its import on
    value = globals()[name] = getattr(importlib.import_module(f"dynamo_xla.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
