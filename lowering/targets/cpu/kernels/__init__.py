"""Which ops run on the kernels of `dynamo_xla.kernels`. Importing a file adds its rules."""

import importlib
import pkgutil

from dynamo_xla.lowering.targets.cpu.kernels.target import WITH_KERNELS

__all__ = ["WITH_KERNELS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
