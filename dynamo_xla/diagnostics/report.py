"""The parts of an explanation."""

import os
from dataclasses import dataclass

from dynamo_xla.graph.bucketing import PaddedSize
from dynamo_xla.user_code import SourceLine

#: How many ops of a profile the text shows. The page shows all.
_SHOWN_OPS = 8


@dataclass(frozen=True)
class OpTime:
    """The measured time of one op on one line, summed over all its uses in a graph."""

    #: The ATen op, with any that were fused into its kernel. XLA names a fusion after its last op.
    op: str
    where: SourceLine | None
    #: What ran it: a kernel of ours, YNNPACK, or code that XLA generated.
    kernel: str
    seconds: float

    def __str__(self) -> str:
        place = f"  {os.path.basename(self.where.file)}:{self.where.line}" if self.where else ""
        return f"{1e3 * self.seconds:8.3f} ms  {self.op} ({self.kernel}){place}"


@dataclass(frozen=True)
class GraphReport:
    """One XLA executable."""

    name: str
    hash: str
    #: Why it ends where it does.
    cause: str
    #: The user's line of its first op.
    where: SourceLine | None
    ops: int
    inputs: int
    outputs: int
    flops: int
    argument_bytes: int
    output_bytes: int
    scratch_bytes: int
    aten: str
    stablehlo: str
    hlo: str
    #: Its symbolic sizes: each one's bucket, or why it has none.
    sizes: tuple[PaddedSize, ...] = ()
    #: Where its time goes, the slowest op first. Empty unless it runs on the CPU, in one process.
    profile: tuple[OpTime, ...] = ()

    @property
    def seconds(self) -> float:
        return sum(time.seconds for time in self.profile)

    def share(self, time: OpTime) -> str:
        return f"{time.seconds / (self.seconds or 1):.0%}"

    def _profile_text(self) -> str:
        rows = (f"\n    {self.share(x):>4} {x}" for x in self.profile[:_SHOWN_OPS])
        return f"\n  Time: {1e3 * self.seconds:.3f} ms{''.join(rows)}" if self.profile else ""

    def __str__(self) -> str:
        return (
            f"XLA graph {self.name} [{self.hash[:8]}]: {self.ops} ops, {self.inputs} inputs, "
            f"{self.outputs} outputs, {self.flops:,} FLOPs\n"
            f"  Memory: {self.argument_bytes:,} bytes of inputs, {self.output_bytes:,} of outputs, "
            f"{self.scratch_bytes:,} of scratch"
            + "".join(f"\n  Size: {size}" for size in self.sizes)
            + self._profile_text()
            + f"\n  Ends at: {self.cause}{_line(self.where)}"
        )


@dataclass(frozen=True)
class EagerReport:
    """A graph break, or an op that falls back."""

    reason: str
    fix: str
    where: SourceLine | None
    #: The op's name; None for a break in Python.
    op: str | None

    def __str__(self) -> str:
        kind = "Fallback" if self.op else "Graph break"
        return f"{kind}: {self.reason}{_line(self.where)}\n  {self.fix}"


@dataclass(frozen=True)
class Divergence:
    """The first op whose result in XLA differs from eager's."""

    op: str
    where: SourceLine | None
    largest_error: float

    def __str__(self) -> str:
        finding = f"{self.op} is the first op to differ from eager, by {self.largest_error:.3g}"
        return finding + _line(self.where)


def _line(where: SourceLine | None) -> str:
    return f"\n  {where}" if where else ""
