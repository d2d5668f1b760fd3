"""The instruction sets that kernels are compiled for, and which of them this processor runs."""

import ctypes
import functools
import platform
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class InstructionSet:
    name: str
    #: As `platform.machine()` names it.
    machine: str
    #: LLVM's name of a baseline processor, and every feature that the code may then use.
    baseline: str
    features: tuple[str, ...]
    #: The float32 values in a vector register, and how many such registers there are.
    lanes: int
    registers: int

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features

    @property
    def has_amx(self) -> bool:
        return "amx-bf16" in self.features


_V3 = "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_V4 = *_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
_VNNI = *_V4, "avx512vnni"
_BF16 = *_VNNI, "avx512bf16"
AMX = InstructionSet("amx", "x86_64", "x86-64-v4", (*_BF16, "amx-tile", "amx-bf16"), 16, 32)
AVX512_BF16 = InstructionSet("avx512_bf16", "x86_64", "x86-64-v4", _BF16, 16, 32)
AVX512_VNNI = InstructionSet("avx512_vnni", "x86_64", "x86-64-v4", _VNNI, 16, 32)
AVX512 = InstructionSet("avx512", "x86_64", "x86-64-v4", _V4, 16, 32)
AVX2 = InstructionSet("avx2", "x86_64", "x86-64-v3", _V3, 8, 16)
NEON = InstructionSet("neon", "aarch64", "generic", ("neon",), 4, 32)
#: Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
_ASK_FOR_AMX = 158, 0x1023, 18


@functools.cache
def _host_features() -> frozenset[str]:
    return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)


@functools.cache
def available() -> list[InstructionSet]:
    """The sets that this processor runs, the fastest first."""
    if sys.platform != "linux":  # tiles live on the stack, and other systems give threads less
        return []
    return [
        each
        for each in (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX2, NEON)
        if each.machine == platform.machine() and _host_features().issuperset(each.features)
        if not each.has_amx or ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_AMX)) == 0
    ]


def current() -> InstructionSet:
    return available()[0]
