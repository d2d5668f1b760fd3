"""The user's own code: its lines among the frames of torch and this package, and its names."""

import functools
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynamo_xla.compat.dynamo_messages import original_name

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_INTERNAL_FOLDERS = (
    TORCH_FOLDER,
    os.path.dirname(__file__) + os.sep,
    os.path.realpath(os.path.join(os.path.dirname(__file__), "lowering")) + os.sep,
    "<eval_with_key>",
    "<frozen ",
)


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    function: str

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}:  {self.text}".rstrip(": ")


def user_frames(frames: Iterable[traceback.FrameSummary]) -> list[SourceLine]:
    """The frames of the user's own code, outermost first."""
    return [
        SourceLine(frame.filename, frame.lineno or 0, original_name(frame.name))
        for frame in frames
        if not frame.filename.startswith(_INTERNAL_FOLDERS)
        and not frame.filename.endswith(("contextlib.py", "typing_extensions.py"))
    ]


def torch_layer(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The module of torch's own layer whose `forward` is the innermost frame, if one is."""
    if (
        not frames
        or frames[-1].name != "forward"
        or not frames[-1].filename.startswith(TORCH_FOLDER)
    ):
        return None
    return "torch." + frames[-1].filename.removeprefix(TORCH_FOLDER)[: -len(".py")].replace(
        os.sep, "."
    )


def calling_frames() -> list[SourceLine]:
    return user_frames(traceback.extract_stack())


@functools.lru_cache(maxsize=4096)
def user_line(stack_trace: str | None) -> SourceLine | None:
    """The innermost user frame of a formatted traceback."""
    frames = user_frames(
        traceback.FrameSummary(file, int(line), name, lookup_line=False)
        for file, line, name in _FRAME.findall(stack_trace or "")
    )
    return frames[-1] if frames else None


def positional_names(function: Any) -> list[str]:
    """The parameters of a function, or of a module's `forward`, that a position can fill."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # many built-in functions have no signature
        return []
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
