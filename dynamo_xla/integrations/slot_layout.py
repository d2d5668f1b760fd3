"""What a slot holds for one sequence: whatever state its model keeps between tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

#: Keys and values of the sequence's own tokens, or of an encoder's output; or a fixed-size state.
POSITIONS, SOURCE, RECURRENT = "positions", "source", "recurrent"


class State(NamedTuple):
    kind: str
    layer: int
    #: Where the layer of a transformers cache has it: an attribute, and a key within that.
    name: str
    key: int
    #: [head, feature] for keys and values.
    shape: Sequence[int]
    dtype: str

    @property
    def model_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def stored_dtype(self) -> torch.dtype:
        """To write a row of 16-bit floats, XLA:CPU would widen the whole cache."""
        return torch.int16 if self.model_dtype.itemsize == 2 else self.model_dtype


class SlotLayout(NamedTuple):
    states: Sequence[State]
    slots: int
    #: The most tokens of a prompt and its answer together, and the most positions of a source.
    context: int
    source_length: int

    def shape_of(self, state: State) -> tuple[int, ...]:
        if state.kind == RECURRENT:
            return self.slots, *state.shape
        length = self.context if state.kind == POSITIONS else self.source_length
        return self.slots, state.shape[0], length, state.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(
            torch.Size(self.shape_of(x)).numel() * x.stored_dtype.itemsize for x in self.states
        )

    @property
    def can_rewind(self) -> bool:
        """Whether a slot's state also serves any shorter prefix of its tokens."""
        return all(state.kind != RECURRENT for state in self.states)


class Rows(NamedTuple):
    """One step's int64 inputs. Each row belongs to another sequence."""

    #: [row, token]
    tokens: Any
    positions: Any
    #: [row]: its slot, its tokens there after this step, and its source's positions.
    #: A spare row has no tokens.
    slots: Any
    ends: Any
    source_ends: Any
    #: The first row's first position, for a model that asks its cache instead of `positions`.
    start: Any

    @classmethod
    def shapes(cls, rows: int, tokens: int) -> "Rows":
        return cls((rows, tokens), (rows, tokens), (rows,), (rows,), (rows,), ())
