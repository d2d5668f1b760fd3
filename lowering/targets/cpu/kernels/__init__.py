"""Which ops run on the kernels of `dynamo_xla.kernels`. Importing a file adds its rules."""

from dynamo_xla.lowering.targets.cpu.kernels import attention, convolution, epilogues, matmul, rows
from dynamo_xla.lowering.targets.cpu.kernels.target import WITH_KERNELS

__all__ = ["WITH_KERNELS", "attention", "convolution", "epilogues", "matmul", "rows"]
