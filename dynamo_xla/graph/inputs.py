"""Where a graph comes from, and why it ends where it does."""

import enum
import re
from dataclasses import dataclass

from dynamo_xla.user_code import SourceLine


class Cause(enum.StrEnum):
    END = "end of a compiled function"
    VALUE_READ = "value read early"
    BREAK = "graph break"
    FALLBACK = "around a fallback"
    BACKWARD = "backward pass"
    EAGER_OP = "eager op"


@dataclass(frozen=True)
class Input:
    """A graph input as the user knows it."""

    name: str
    is_weight: bool = False

    @classmethod
    def from_source(cls, source: str, is_parameter: bool) -> "Input":
        """A weight is named as in the `state_dict()` of the outermost module that holds it."""
        if "._parameters[" in source or "._buffers[" in source:
            within_module = re.sub(
                r"^.*?(?=\._(modules|parameters|buffers)\[)", "", source, count=1
            )
            return cls(readable(within_module).removeprefix("."), is_weight=True)
        return cls(readable(source), is_parameter)


def readable(expression: str) -> str:
    """Dynamo's `L['self']._modules['fc']._parameters['weight']` as `self.fc.weight`."""
    expression = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", expression)
    expression = re.sub(
        r"\b\w+\.__closure__\[\d+\]\.cell_contents", "<closure variable>", expression
    )
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", expression)


@dataclass(frozen=True)
class Interruption:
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
