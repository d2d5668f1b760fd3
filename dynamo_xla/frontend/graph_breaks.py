"""Dynamo's graph breaks and recompiles, as far as a backend can see them."""

import dataclasses
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from dynamo_xla.compat import dynamo
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.graph import events, interruptions
from dynamo_xla.graph.inputs import Interruption, readable
from dynamo_xla.user_code import resumed_line, user_line

#: Breaks that ended a graph, by `id`. The others came before a function's first tensor op.
_claimed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Breaks:
    #: A break ahead of this graph that no earlier graph reports.
    before: Interruption | None
    after: Interruption | None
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
                events.interrupted(before)
            if after is None:
                return run(*args)
            events.check_allowed(after)
            results = run(*args)
            events.interrupted(after, counted=self.after_is_own)
            return results

        return dynamo.untraced(run_between_breaks)


def around(module: GraphModule, code: types.CodeType | None) -> Breaks:
    ending = dynamo.break_ending(module)
    before = None
    if code is not None and (line := resumed_line(code.co_name)) is not None:
        for earlier in reversed(dynamo.breaks_so_far()):
            frames = [(frame.filename, frame.lineno) for frame in earlier.user_stack[:1]]
            if earlier is not ending and frames == [(code.co_filename, line)]:
                before = None if id(earlier) in _claimed else earlier
                break
    if ending is not None:
        _claimed[id(ending)] = ending
    first, last = (
        b and interruptions.from_dynamo(b.reason, b.user_stack) for b in (before, ending)
    )
    return Breaks(first, last, after_is_own=ending is not None and len(ending.user_stack) <= 1)


def why_recompiled(code: types.CodeType | None, rename: Callable[[str], str]) -> str | None:
    """The guard that failed, and the user's line that it protects."""
    reason = dynamo.failed_guard(code) if code is not None else None
    return reason and _describe_guard(rename(reason))


def _describe_guard(reason: str) -> str:
    condition = readable(re.split(r"\s+#|\n", reason.strip())[0])
    if state := re.match(r"GLOBAL_STATE changed: (.*)", condition):
        return f"torch's {state[1].strip()} changed"
    where = user_line(reason)
    said = condition if "mismatch" in condition else f"`{condition}` no longer holds"
    return f"{said}, at {where}" if where else said
