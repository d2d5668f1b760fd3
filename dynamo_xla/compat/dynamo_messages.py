"""What Dynamo's messages and generated names look like."""

import enum
import re
from collections.abc import Sequence


class BreakKind(enum.Enum):
    """The kinds of graph break.

    Each value is a pattern in Dynamo's message. The first that matches decides.
    """

    BRANCH = r"Data-dependent branching|generic_jump|data-dependent jump|guard on data-dependent"
    SHAPE = r"Dynamic shape operator|dynamic output shape|dynamic_output_shape"
    READ = (
        r"Tensor\.item|\.item\(\)|tolist|Tensor\.numpy|Data dependent operator|local_scalar_dense"
    )
    PRINT = r"builtin (operator )?`?(print|repr|str|format)\b|logging\.Logger|Logger not supported"
    BACKWARD = r"Tensor\.backward"
    REQUESTED = r"Call to `torch\._dynamo\.graph_break"
    DISABLED = r"torch\.compiler\.disable"
    #: A tensor op or a layer that Dynamo itself cannot take.
    OP = r"args/kwargs to proxy|(wrap|support) RNN|([Ss]parse |[Qq]uantized |Nested)[Tt]ensor"


_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_(\d+)")
_MODULE_MEMBER = r"\._(?:modules|parameters|buffers)\["
_WRAPPERS_ARGUMENT = r"L\['(args|kwargs)'\]\[([^\]]+)\]"


def _without_hints(message: str) -> str:
    """Cut the hints from a break's message. They name causes other than the one at hand."""
    return re.sub(r"\n\s*(Hint:|For more details).*", "", message)


def break_kind(message: str, source_line: str) -> BreakKind | None:
    # A format spec on a tensor is a TypeError that nothing handles, or gives an unknown value.
    is_vague = "exception handler" in message or "<unknown type>" in message
    if is_vague and re.search(r"""\bf["']|\bformat\(""", source_line):
        return BreakKind.PRINT
    return next((k for k in BreakKind if re.search(k.value, _without_hints(message))), None)


def broken_op(message: str) -> str | None:
    found = re.search(r"aten\.\w+\.\w+", _without_hints(message))
    return found[0] if found else None


def explanation(message: str) -> str:
    found = re.search(r"Explanation: (.+)", message)
    return found[1] if found else message.strip().partition("\n")[0]


def original_name(function: str) -> str:
    """A function's own name, from the one that Dynamo gives its rest after a graph break."""
    resumed = _RESUMED.fullmatch(function)
    return original_name(resumed[1]) if resumed else function


def resumed_line(function: str) -> int | None:
    resumed = _RESUMED.fullmatch(function)
    return int(resumed[2]) if resumed else None


def readable(expression: str) -> str:
    """`L['self']._modules['fc']._parameters['weight']` as `self.fc.weight`."""
    expression = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", expression)
    expression = re.sub(
        r"\b\w+\.__closure__\[\d+\]\.cell_contents", "<closure variable>", expression
    )
    return re.sub(rf"{_MODULE_MEMBER}'([^']+)'\]", r".\1", expression)


def weight_name(expression: str) -> str | None:
    """A parameter's or buffer's key in the `state_dict()` of the outermost module on the way."""
    if "._parameters[" not in expression and "._buffers[" not in expression:
        return None
    return readable(re.sub(rf"^.*?(?={_MODULE_MEMBER})", "", expression, count=1)).removeprefix(".")


def is_size(name: str) -> bool:
    return ".size()" in name


def argument_expression(key: int | str) -> str:
    """Dynamo's name for an argument of a function that takes `*args, **kwargs`."""
    return f"L['args'][{key}]" if isinstance(key, int) else f"L['kwargs'][{key!r}]"


def with_argument_names(text: str, positional: Sequence[str]) -> str:
    """Name such arguments as the function that they are passed on to does."""

    def name(match: re.Match[str]) -> str:
        if match[1] == "kwargs":
            return match[2].strip("'")
        position = int(match[2]) if match[2].isdecimal() else len(positional)
        return (*positional[position : position + 1], match[0])[0]

    return re.sub(_WRAPPERS_ARGUMENT, name, text)


def guard_in_words(reason: str) -> tuple[str, bool]:
    """What a failed guard says, and whether it is about a line of the user's."""
    condition = readable(re.split(r"\s+#|\n", reason.strip())[0])
    if state := re.match(r"GLOBAL_STATE changed: (.*)", condition):
        return f"torch's {state[1].strip()} changed", False
    return condition if "mismatch" in condition else f"`{condition}` no longer holds", True
