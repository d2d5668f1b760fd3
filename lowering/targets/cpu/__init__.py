"""XLA:CPU. Importing a file adds its replacements to the target."""

import importlib
import pkgutil

from dynamo_xla.lowering.targets.cpu import bfloat16, passes
from dynamo_xla.lowering.targets.cpu.target import CPU, KEEPS_DENORMALS
from dynamo_xla.lowering.targets.cpu.workarounds import compile_faults, denormals
from dynamo_xla.lowering.workaround import is_needed

__all__ = ["CPU"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

# The StableHLO passes, in the order in which they run.
CPU.module_passes += [
    passes.constrain_marked_barriers,
    passes.fence_narrow_joins,
    *filter(is_needed, [compile_faults.bfloat16_moved_as_bits]),
    *filter(is_needed, [compile_faults.loops_with_barriers_stay_loops]),
    *[passes.fence_matmuls] * is_needed(compile_faults.matmul_apart_from_reduction),
    passes.sum_over_unit_axes,
    bfloat16.round_with_integers,
    *[denormals.rescale_denormals] * KEEPS_DENORMALS,
]
