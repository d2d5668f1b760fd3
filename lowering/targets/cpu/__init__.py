"""XLA:CPU. Importing a file adds its rules, passes or workarounds to the target."""

from dynamo_xla.lowering.targets.cpu import (  # noqa: F401
    attention,
    casts,
    compile_faults,
    convolution,
    grouped,
    images,
    matmul,
    pipeline,
    repacking,
    workarounds,
)
from dynamo_xla.lowering.targets.cpu.target import CPU

__all__ = ["CPU"]
