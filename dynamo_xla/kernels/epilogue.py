"""Pointwise ops that run on a tile of results while it is still in cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from dynamo_xla.kernels.extents import place_of
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    erfc,
    exp,
    fma,
    interleaved,
    lanes,
    loop,
    maximum,
    minimum,
    rounded,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, require_equal


def _gelu(x: Value) -> Value:
    outside = erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return x * where(x < 0.0, outside, 1.0 - outside)


def _gelu_tanh(x: Value) -> Value:
    return x / (1.0 + exp(fma(x * x, 0.044715, 1.0) * x * -math.sqrt(8 / math.pi)))


_ACTIVATIONS = {"gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": lambda x: x / (1.0 + exp(-x))}
_OPS: dict[str, Callable[..., Value]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    **_ACTIVATIONS,
}


class Step(NamedTuple):
    op: str
    #: Numbers; vectors with a value for each column; or, if `is_matrix`, arrays like the result.
    operands: tuple[Any, ...] = ()
    is_matrix: bool = False
    #: Whether it starts an op of its own in eager, which has rounded the value before it.
    rounds: bool = True


class Output(NamedTuple):
    """A row-major matrix of results, and the steps that each goes through on its way there."""

    data: Buffer
    stride: Size
    steps: tuple[Step, ...] = ()
    #: Where each of the kernel's rows goes, if not to the row of that number.
    places: Buffer = None

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: Any, steps: tuple[Step, ...] = ()) -> "Output":
        """A new result, whose columns are the last axis."""
        for step in steps:
            size = math.prod(shape) if step.is_matrix else shape[-1]
            require_equal(*((y.size, size) for y in step.operands if not isinstance(y, float)))
        return cls(Result(shape, dtype), shape[-1], steps)

    def over(self, earlier: Array) -> "Output":
        """The same output, over an earlier launch's. Rows that are not written stay as they are."""
        return self._replace(data=dataclasses.replace(self.data, overwrites=earlier))

    def require(self, rows: int) -> None:
        """Check that a kernel may write so many rows."""
        size = math.prod(self.data.shape[:-1]) if self.places is None else self.places.size
        require_equal((size, rows))

    def write(
        self, tile: Pointer, tile_stride: Any, row: Any, column: Any, rows: Any, columns: Any
    ) -> None:
        """Finish a tile of float32 sums, whose corner is at `row` and `column`."""
        for r in loop(rows):
            start, own, done = self.start_of(row + r), tile + r * tile_stride, 0
            if any(step.op in _ACTIVATIONS for step in self.steps):
                with interleaved(2):
                    done = columns // lanes() * lanes()
                    for c in loop(0, done, lanes()):
                        self.put((own + c).load(), start, column + c, None)
            for c, tail in vectors(columns - done):
                self.put((own + done + c).load(), start, column + done + c, tail)

    def start_of(self, row: Any) -> Value:
        return place_of(self.places, row) * self.stride

    def put(self, x: Value, start: Value, column: Any, tail: Tail) -> None:
        place = start + column
        for step in self.steps:
            operands = (
                (y + (place if step.is_matrix else column)).load(tail)
                if isinstance(y, Pointer)
                else y
                for y in step.operands
            )
            x = _OPS[step.op](rounded(x, self.data.dtype) if step.rounds else x, *operands)
        (self.data + place).store(x, tail)
