"""A compiled program, and the facts about it that must survive in the disk cache."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dynamo_xla.compat import narrowing, pjrt
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.errors import OutOfBounds
from dynamo_xla.layout import Layout, dense_strides

SCALAR_DTYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


@dataclass(frozen=True)
class Signature:
    """What goes into an executable; see `lowering/program.py` for the convention."""

    inputs: tuple[Layout, ...]
    scalars: tuple[type, ...] = ()
    updated: tuple[int, ...] = ()
    #: How many random ops there are. Their seeds come as one vector.
    seeds: int = 0
    #: Positions of the inputs that stay the same from call to call.
    weights: frozenset[int] = frozenset()
    #: Whether the arguments end with memory for each output, which is donated too.
    brings_outputs: bool = False
    #: Whether an earlier call's failure code follows the seeds.
    follows_failure: bool = False
    #: Whether Python's floats, and the failure code, cross in 32 bits.
    is_narrow: bool = False

    @property
    def failure_type(self) -> tuple[tuple[int, ...], np.dtype]:
        return (2,), np.dtype(np.int32 if self.is_narrow else np.int64)

    def argument_types(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        tensors = [(layout.stored_shape, TO_NUMPY[layout.dtype]) for layout in self.inputs]
        scalars = [((), TO_NUMPY[SCALAR_DTYPES[kind]]) for kind in self.scalars]
        types = [*tensors, *scalars, *[((self.seeds,), np.dtype(np.int64))] * bool(self.seeds)]
        types += [self.failure_type] * self.follows_failure
        return [(shape, narrowing.FLOATS.get(x, x) if self.is_narrow else x) for shape, x in types]


@dataclass(frozen=True)
class Output:
    """The tensor to make of one result."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    device: str = "cpu"

    @classmethod
    def contiguous(cls, dtype: str, shape: Sequence[int]) -> "Output":
        return cls(dtype, tuple(shape), dense_strides(shape, range(len(shape))))

    @property
    def layout(self) -> Layout:
        return Layout.strided(getattr(torch, self.dtype), self.shape, self.strides)


@dataclass(frozen=True)
class Description:
    """What comes out of an executable."""

    outputs: Sequence[Output]
    #: By failure code, from 1: the exception's name, its message, and the op's position.
    checks: Sequence[tuple[str, str, int]]
    #: A hash of the StableHLO, which the compiler fills in.
    program: str = ""
    #: The kernels that it calls, likewise.
    kernels: Sequence[str] = ()

    def to_json(self) -> Any:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> "Description":
        return cls(
            [Output(**output) for output in data["outputs"]],
            [*map(tuple, data["checks"])],
            data["program"],
            data["kernels"],
        )


@dataclass(frozen=True)
class Executable:
    loaded: pjrt.LoadedExecutable
    description: Description
    key: str
    seconds: float
    from_disk: bool
    #: 0 if it cannot be serialised.
    serialised_bytes: int
    #: Only for a program over several devices.
    result_shardings: Sequence[Any] | None = None


class DataError(Exception):
    """A check in the executable failed. The caller raises what eager would have."""

    def __init__(self, check: tuple[str, str, int], value: int) -> None:
        super().__init__()
        self.check, self.value = check, value

    def as_eager_error(self, op: str, where: object) -> Exception:
        name, message, _ = self.check
        kinds = {
            kind.__name__: kind for kind in (IndexError, OutOfBounds, torch.linalg.LinAlgError)
        }
        text = f"{op}: {message.replace('{}', str(self.value))}"
        return kinds.get(name, RuntimeError)(f"{text}\n  {where}" if where else text)
