"""XLA:CPU. Importing a file adds its replacements to the target."""

import importlib
import pkgutil

from dynamo_xla.lowering.targets.cpu import (
    compile_faults,
    denormals,
    layouts,
    matmul_fences,
    unit_axes,
)
from dynamo_xla.lowering.targets.cpu.target import CPU, KEEPS_DENORMALS
from dynamo_xla.lowering.workaround import is_needed

__all__ = ["CPU"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

# The StableHLO passes, in the order in which they run.
CPU.module_passes += [
    layouts.constrain_marked_barriers,
    *filter(is_needed, [compile_faults.bfloat16_moved_as_bits]),
    *filter(is_needed, [compile_faults.loops_with_barriers_stay_loops]),
    *[matmul_fences.fence_matmuls] * is_needed(compile_faults.matmul_apart_from_reduction),
    unit_axes.sum_over_unit_axes,
    *[denormals.rescale_denormals] * KEEPS_DENORMALS,
]
