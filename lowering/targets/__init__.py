"""What is fast, or broken, on each platform. Nothing portable imports from here."""

from dynamo_xla.compat import precision
from dynamo_xla.kernels import isa
from dynamo_xla.lowering.target import Target
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu import CPU
from dynamo_xla.lowering.targets.cpu.kernels import WITH_KERNELS
from dynamo_xla.lowering.targets.cuda import CUDA
from dynamo_xla.lowering.targets.tpu import TPU

__all__ = ["BY_PLATFORM", "ELSEWHERE", "PORTABLE", "WITH_KERNELS", "target_for"]

#: The plain definition of every op, for a platform that has no target of its own.
PORTABLE = Target("portable", precision=precision.elsewhere)
#: For runtimes other than XLA. Few of them have float64, and none needs XLA's workarounds.
ELSEWHERE = Target(
    "elsewhere", precision=precision.elsewhere, refuses=TPU.refuses, has_float64=False
)
BY_PLATFORM = {"cpu": CPU, "cuda": CUDA, "tpu": TPU}
for _target in (PORTABLE, CPU, CUDA, TPU):
    simplifier.protect(_target)


def target_for(platform: str, *, kernels: bool = False) -> Target:
    target = BY_PLATFORM.get(platform, PORTABLE)
    return WITH_KERNELS if kernels and target is CPU and isa.available() else target
