"""Dynamo's graph breaks and recompiles, as far as a backend can see them."""

import dataclasses
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import GraphModule

from dynamo_xla.compat import dynamo, dynamo_messages
from dynamo_xla.compat.dynamo_messages import BreakKind
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import FIXED_SHAPE, READ, RETURN_IT, Cause, FallbackReason
from dynamo_xla.user_code import torch_layer, user_frames, user_line

#: The cause, the reason and the fix.
_IN_PLAIN_WORDS = {
    BreakKind.BRANCH: (
        Cause.VALUE_READ,
        f"{READ}, to choose what to do next",
        "Choose with torch.where or torch.cond, or return the tensor and test it outside.",
    ),
    BreakKind.SHAPE: (Cause.FALLBACK, "the shape of a result depends on the data", FIXED_SHAPE),
    BreakKind.READ: (Cause.VALUE_READ, READ, RETURN_IT),
    BreakKind.PRINT: (
        Cause.VALUE_READ,
        "it prints or formats a value inside the function",
        "Return the value and print it outside the function.",
    ),
    BreakKind.BACKWARD: (
        Cause.BREAK,
        "it calls backward(), which torch.compile leaves to eager",
        "Use dynamo_xla.compile, which captures a whole training step.",
    ),
    BreakKind.REQUESTED: (
        Cause.BREAK,
        "it asks for a graph break",
        "Remove the graph_break() call.",
    ),
    BreakKind.DISABLED: (
        Cause.BREAK,
        "it calls a function that is marked not to be compiled",
        "Move that call out of the compiled function.",
    ),
}

#: Breaks that ended a graph, by `id`. The others came before a function's first tensor op.
_claimed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Breaks:
    #: A break ahead of this graph that no earlier graph reports.
    before: FallbackReason | None
    after: FallbackReason | None
    #: A break in a called function shows again when Dynamo compiles that function itself.
    after_is_own: bool

    def wrap(self, run: Callable[..., Any], name: str, full_graph: bool) -> Callable[..., Any]:
        before, after = self.before, self.after
        if before is None and after is None:
            return run
        fallbacks = [each for each in (before, after) if each is not None and each.op]

        def run_between_breaks(*args: Any) -> Any:
            if full_graph and fallbacks:
                raise GraphBreakError(fallbacks[0].message(name))
            if before is not None:
                events.record_fallback(before)
            if after is None:
                return run(*args)
            events.about_to_fall_back(after)
            results = run(*args)
            events.record_fallback(after, counted=self.after_is_own)
            return results

        return dynamo.untraced(run_between_breaks)


def around(module: GraphModule, code: types.CodeType | None) -> Breaks:
    ending = dynamo.break_ending(module)
    before = None
    if code is not None and (line := dynamo_messages.resumed_line(code.co_name)) is not None:
        for earlier in reversed(dynamo.breaks_so_far()):
            frames = [(frame.filename, frame.lineno) for frame in earlier.user_stack[:1]]
            if earlier is not ending and frames == [(code.co_filename, line)]:
                before = None if id(earlier) in _claimed else earlier
                break
    if ending is not None:
        _claimed[id(ending)] = ending
    first, last = (b and from_dynamo(b.reason, b.user_stack) for b in (before, ending))
    return Breaks(
        first, last, after_is_own=ending is not None and len(user_frames(ending.user_stack)) <= 1
    )


def why_recompiled(code: types.CodeType | None, rename: Callable[[str], str]) -> str | None:
    """The guard that failed, and the user's line that it protects."""
    reason = dynamo.failed_guard(code) if code is not None else None
    return reason and _describe_guard(rename(reason))


def _describe_guard(reason: str) -> str:
    said, has_line = dynamo_messages.guard_in_words(reason)
    where = user_line(reason) if has_line else None
    return f"{said}, at {where}" if where else said


def is_torchs_fault(error: Exception) -> bool:
    """Whether an error of a trace arose in torch, and not in this backend, as for a bad option."""
    if not isinstance(error, dynamo.BackendCompilerFailed):
        return True
    frames = traceback.walk_tb(error.inner_exception.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    own = [name for name in modules if name.startswith("dynamo_xla.")]
    return own[-1:] == [dynamo.__name__] and modules[-1] != own[-1]


def from_crash(error: Exception) -> FallbackReason:
    """Describe an exception that Dynamo or AOTAutograd has raised instead of breaking the graph."""
    cause = getattr(error, "inner_exception", error)
    detail = f"{type(cause).__name__}: {dynamo_messages.explanation(str(cause))[:300]}".rstrip(". ")
    frames = user_frames(getattr(error, "real_stack", None) or ())
    fix = "The results are the same. To compile it, write this part with other ops."
    reason = f"torch fails to trace it ({detail})"
    return FallbackReason(Cause.BREAK, reason, fix, frames[-1] if frames else None, is_break=True)


def from_dynamo(message: str, stack: Iterable[traceback.FrameSummary] | None) -> FallbackReason:
    stack = list(stack or ())
    frames = user_frames(stack)
    where = frames[-1] if frames else None
    kind = dynamo_messages.break_kind(message, where.text if where else "")
    detail = dynamo_messages.explanation(message)[:300].rstrip(". ")
    layer = torch_layer(stack)
    if kind is BreakKind.OP or (kind is None and layer):
        op = layer or f"untraced: {detail[:80]}"
        reason = f"{layer or 'an op'} runs in eager, because Dynamo cannot trace it ({detail})"
        fix = "Use dense, unquantised tensors there; for a recurrent layer, dynamo_xla.compile."
        return FallbackReason(Cause.FALLBACK, reason, fix, where, op, is_break=True)
    if kind is None:
        fix = "Move this line out of the compiled function, or write it with tensor ops."
        reason = f"Dynamo cannot trace this Python ({detail})"
        return FallbackReason(Cause.BREAK, reason, fix, where, is_break=True)
    cause, reason, fix = _IN_PLAIN_WORDS[kind]
    name = dynamo_messages.broken_op(message) if cause is Cause.FALLBACK else None
    return FallbackReason(
        cause, f"{reason} ({name})" if name else reason, fix, where, name, is_break=True
    )
