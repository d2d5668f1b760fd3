"""A loaded model with example inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor


class ModelError(Exception):
    """MODEL cannot be loaded or used. The message is one line for the user."""


@dataclass(frozen=True)
class Model:
    name: str
    #: An `nn.Module`, or a loaded bundle.
    function: Any
    #: Example inputs, by the names of `forward`'s parameters.
    inputs: Mapping[str, Any]
    #: For a Hugging Face model: its id or folder, and its tokenizer if it has one.
    source: str | None = None
    tokenizer: Any = None
    #: The longest sequence that the model takes, if it says.
    max_length: int | None = None
    pad_token: int = 0
    #: What it does with texts or images, if its files say; see `integrations/tasks.py`.
    task: Any = None
    #: Of a bundle.
    manifest: Mapping[str, Any] | None = None
    #: All that it was loaded from, if it has no code of the user's.
    files: Sequence[Path] = ()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Tensor)}
