"""All that the model runner needs to know of a model: its compiled steps, and its slots' layout."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from dynamo_xla.executable import Executable
from dynamo_xla.integrations.slot_layout import SlotLayout

#: The kinds of step. The first two read tokens, and give logits after the last or after every one.
LAST, EVERY, ENCODE, ALLOCATE = "last", "every", "encode", "allocate"


class UnsupportedModel(Exception):
    """The model cannot generate in shared slots. The message says why."""


class StepShape(NamedTuple):
    kind: str
    rows: int
    tokens: int


ONE_TOKEN, ALLOCATION = StepShape(LAST, 1, 1), StepShape(ALLOCATE, 0, 0)


class Step(NamedTuple):
    """Its executable takes the slots' states, then its inputs, and then these weights."""

    executable: Executable
    weights: list[str]


@dataclass
class Plan:
    layout: SlotLayout
    vocabulary: int
    steps: dict[StepShape, Step]
    #: The weights that are neither parameters nor buffers of the model.
    constants: dict[str, Tensor]


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
