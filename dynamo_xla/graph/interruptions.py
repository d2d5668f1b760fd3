"""Saying in plain words why Dynamo broke a graph or an op fell back, and what to do."""

import re
import traceback
from collections.abc import Iterable

from torch.fx import Node

from dynamo_xla.graph.inputs import Cause, Interruption
from dynamo_xla.lowering import nodes, support
from dynamo_xla.user_code import SourceLine, user_frames

_READ = "it needs a tensor's value before the function has run"
_RETURN_IT = "Return the tensor and read it outside the function."
_FIXED_SHAPE = "Keep the shape fixed: use torch.where or multiply by the mask instead of selecting."

#: A pattern in Dynamo's message; the cause, the reason and the fix.
_KNOWN_BREAKS = [
    (
        r"Data-dependent branching|generic_jump|data-dependent jump|guard on data-dependent",
        (Cause.VALUE_READ, f"{_READ}, to choose what to do next"),
        "Choose with torch.where or torch.cond, or return the tensor and test it outside.",
    ),
    (
        r"Dynamic shape operator|dynamic output shape|dynamic_output_shape",
        (Cause.FALLBACK, "the shape of a result depends on the data"),
        _FIXED_SHAPE,
    ),
    (
        r"Tensor\.item|\.item\(\)|tolist|Tensor\.numpy|Data dependent operator|local_scalar_dense",
        (Cause.VALUE_READ, _READ),
        _RETURN_IT,
    ),
    (
        r"builtin (operator )?`?(print|repr|str|format)\b|logging\.Logger|Logger not supported",
        (Cause.VALUE_READ, "it prints or formats a value inside the function"),
        "Return the value and print it outside the function.",
    ),
    (
        r"Tensor\.backward",
        (Cause.BREAK, "it calls backward(), which torch.compile leaves to eager"),
        "Use dynamo_xla.compile, which captures a whole training step.",
    ),
    (
        r"Call to `torch\._dynamo\.graph_break",
        (Cause.BREAK, "it asks for a graph break"),
        "Remove the graph_break() call.",
    ),
    (
        r"torch\.compiler\.disable",
        (Cause.BREAK, "it calls a function that is marked not to be compiled"),
        "Move that call out of the compiled function.",
    ),
]


def from_dynamo(message: str, stack: Iterable[traceback.FrameSummary] | None) -> Interruption:
    frames = user_frames(stack or ())
    where = frames[-1] if frames else None
    # Hints name causes other than the one at hand.
    summary = re.sub(r"\n\s*(Hint:|For more details).*", "", message)
    if (
        where
        and "exception handler" in message
        and re.search(r"""\bf["']|\bformat\(""", where.text)
    ):
        summary = "builtin format"  # Dynamo reports a format spec on a tensor as a TypeError
    for pattern, (cause, reason), fix in _KNOWN_BREAKS:
        if re.search(pattern, summary):
            op = re.search(r"aten\.\w+\.\w+", summary) if cause is Cause.FALLBACK else None
            reason = f"{reason} ({op[0]})" if op else reason
            return Interruption(cause, reason, fix, where, op and op[0], is_break=True)
    explanation = re.search(r"Explanation: (.+)", message)
    detail = (explanation[1] if explanation else message.strip().partition("\n")[0])[:300]
    return Interruption(
        Cause.BREAK,
        f"Dynamo cannot trace this Python ({detail.rstrip('. ')})",
        "Move this line out of the compiled function, or write it with tensor ops.",
        where,
        is_break=True,
    )


def from_refusal(node: Node, refusal: str) -> Interruption:
    return from_op(nodes.op_name(node), refusal, nodes.line_of(node))


def from_op(op: str, refusal: str, where: SourceLine | None) -> Interruption:
    if refusal == support.READS_VALUE:
        return Interruption(Cause.VALUE_READ, _READ, _RETURN_IT, where, op)
    fix = "Write it with other ops, or give it a rule with dynamo_xla.register_lowering."
    fix = _FIXED_SHAPE if support.SHAPE_FROM_DATA in refusal else fix
    fix = "The results are the same." if "c10d" in op else fix
    return Interruption(Cause.FALLBACK, f"{op} runs in eager, because {refusal}", fix, where, op)
