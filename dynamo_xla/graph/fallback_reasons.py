"""What ends an XLA execution early, in plain words: a graph break, or an op that falls back."""

import enum
from dataclasses import dataclass

from torch.fx import Node

from dynamo_xla.lowering import nodes, support
from dynamo_xla.user_code import SourceLine

READ = "it needs a tensor's value before the function has run"
RETURN_IT = "Return the tensor and read it outside the function."
FIXED_SHAPE = "Keep the shape fixed: use torch.where or multiply by the mask instead of selecting."


class Cause(enum.StrEnum):
    END = "end of a compiled function"
    VALUE_READ = "value read early"
    BREAK = "graph break"
    FALLBACK = "around a fallback"
    BACKWARD = "backward pass"
    EAGER_OP = "eager op"


@dataclass(frozen=True)
class FallbackReason:
    """Something that XLA does not run: a graph break, or an op that falls back."""

    cause: Cause
    #: What happens there, in plain words.
    reason: str
    fix: str
    where: SourceLine | None
    #: The op that runs in eager, if it is one op.
    op: str | None = None
    #: Whether Dynamo ended its graph here, rather than the partitioner a segment.
    is_break: bool = False

    def message(self, function: str) -> str:
        where = f"\n  {self.where}" if self.where else ""
        return f"{function} cannot run as one XLA execution: {self.reason}.{where}\n  {self.fix}"

    def __str__(self) -> str:
        return f"{self.reason}, at {self.where}" if self.where else self.reason


def from_refusal(node: Node, refusal: str) -> FallbackReason:
    return from_op(nodes.op_name(node), refusal, nodes.line_of(node))


def from_op(op: str, refusal: str, where: SourceLine | None) -> FallbackReason:
    if refusal == support.READS_VALUE:
        return FallbackReason(Cause.VALUE_READ, READ, RETURN_IT, where, op)
    fix = "Write it with other ops, or give it a rule with dynamo_xla.register_lowering."
    fix = FIXED_SHAPE if support.SHAPE_FROM_DATA in refusal else fix
    fix = "The results are the same." if "c10d" in op else fix
    return FallbackReason(Cause.FALLBACK, f"{op} runs in eager, because {refusal}", fix, where, op)
