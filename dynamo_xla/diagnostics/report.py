"""The parts of an explanation."""

from dataclasses import dataclass

from dynamo_xla.graph.bucketing import PaddedSize
from dynamo_xla.user_code import SourceLine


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

    def __str__(self) -> str:
        return (
            f"XLA graph {self.name} [{self.hash[:8]}]: {self.ops} ops, {self.inputs} inputs, "
            f"{self.outputs} outputs, {self.flops:,} FLOPs\n"
            f"  Memory: {self.argument_bytes:,} bytes of inputs, {self.output_bytes:,} of outputs, "
            f"{self.scratch_bytes:,} of scratch"
            + "".join(f"\n  Size: {size}" for size in self.sizes)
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
