"""Weighted sums of a few taps along the last two axes: resizing, edge padding, adaptive pooling."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import isa
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    fma,
    lanes,
    local,
    loop,
    minimum,
    splat,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, launch, require_equal
from dynamo_xla.kernels.rows import Rows

#: A row that has been summed down the image waits on the stack.
MAX_WIDTH = 1 << 14
#: What the positions of one tap are like, over a vector of outputs.
_ABSENT, _CONSECUTIVE, _SCATTERED = range(3)


class Table(NamedTuple):
    """The taps along one axis. Arrays are [tap, output], and a negative position is no tap."""

    positions: Buffer
    weights: Buffer
    taps: Size
    outputs: Size
    inputs: Size
    #: Each output is one input, bit for bit.
    only_copies: bool

    @classmethod
    def of(cls, positions: np.ndarray, weights: np.ndarray | None, inputs: int) -> "Table":
        """From arrays that are [output, tap]."""
        require_equal((max(positions.max() + 1, inputs), inputs))
        only_copies = weights is None and positions.shape[1] == 1 and bool(positions.min() >= 0)
        weights = None if weights is None else weights.T.astype(np.float32)
        outputs, taps = positions.shape
        return cls(positions.T.astype(np.int32), weights, taps, outputs, inputs, only_copies)

    def added(self, total: Value, term: Value, weight: Any) -> Value:
        if self.only_copies:
            return term
        return total + term if weight is None else fma(term, weight, total)


def _summed_down(plane: Pointer, down: Table, output: Value, width: Value) -> Pointer:
    if down.only_copies:
        return plane + down.positions[output] * width
    row = local(MAX_WIDTH)
    for at in loop(0, width, lanes()):
        (row + at).store(0.0)
    for place in loop(output, down.taps * down.outputs, down.outputs):
        position, weight = down.positions[place], down.weights and down.weights[place]
        with when(position >= 0):
            for at, tail in vectors(width):
                term = (plane + position * width + at).load(tail)
                (row + at).store(down.added((row + at).load(), term, weight))
    return row


def _summed_across(row: Pointer, across: Table, kinds: Pointer, at: Value, tail: Tail) -> Value:
    total = Variable(splat(0.0))
    for tap in loop(1 if across.only_copies else across.taps):
        place, kind = tap * across.outputs + at, kinds[at // lanes() * across.taps + tap]
        weight = across.weights and (across.weights + place).load(tail)
        with when(kind == _CONSECUTIVE):
            total.set(across.added(total, (row + across.positions[place]).load(tail), weight))
        with when(kind == _SCATTERED):
            positions = (across.positions + place).load_bits(tail)
            term = row.gather(where(positions < 0, 0, positions))
            total.set(where(positions < 0, total, across.added(total, term, weight)))
    return total


def _resample(
    x: Pointer, down: Table | None, across: Table, kinds: Pointer, rows: Rows, y: Pointer
) -> None:
    width, only_copies = across.inputs, all(t.only_copies for t in (down, across) if t)
    for number in rows.in_parallel():
        row = x + number * width
        if down is not None:
            plane = x + number // down.outputs * down.inputs * width
            row = _summed_down(plane, down, number % down.outputs, width)
        for at, tail in vectors(across.outputs):
            out, value = y + number * rows.length + at, _summed_across(row, across, kinds, at, tail)
            if only_copies and x.dtype == y.dtype == "bfloat16":  # nothing to round
                out, value = out.view("int16"), value.bits() >> 16
            out.store(value, tail)


def _pad_edges(
    x: Pointer, down: Table | None, across: Table, run: tuple[Value, Value], rows: Rows, y: Pointer
) -> None:
    """Copy bit for bit. The outputs of `run`, a vector or more, have consecutive inputs."""
    (first, count), bits = run, f"int{8 * x.element_bytes}"
    step, x, y = 4 * lanes() // x.element_bytes, x.view(bits), y.view(bits)
    for number in rows.in_parallel():
        line = number
        if down is not None:
            line = number // down.outputs * down.inputs + down.positions[number % down.outputs]
        source, out = x + line * across.inputs, y + number * rows.length
        for start, stop in ((0, first), (first + count, across.outputs)):
            for at in loop(start, stop):
                out[at] = source[across.positions[at]]
        source += across.positions[first]
        for at in loop(0, count, step):
            place = minimum(at, count - step)
            (out + first + place).view("float32").store((source + place).view("float32").load())


def _longest_run(positions: np.ndarray) -> tuple[int, int]:
    """The first and the number of the most outputs in a row whose inputs are consecutive."""
    edges = np.r_[0, np.flatnonzero(np.diff(positions) != 1) + 1, len(positions)]
    longest = np.diff(edges).argmax()
    return int(edges[longest]), int(edges[longest + 1] - edges[longest])


def _kinds(positions: np.ndarray, vector: int) -> np.ndarray:
    """[vector of outputs, tap]."""
    kinds = []
    for part in np.split(positions, range(vector, positions.shape[1], vector), 1):
        is_consecutive = (np.diff(part) == 1).all(1) & (part[:, 0] >= 0)
        kinds.append(
            np.select([part.max(1) < 0, is_consecutive], [_ABSENT, _CONSECUTIVE], _SCATTERED)
        )
    return np.array(kinds, np.int8)


def resample(x: Array, down: Table | None, across: Table, dtype: Any) -> Array:
    tables = [table for table in (down, across) if table]
    require_equal((x.shape[-len(tables) :], tuple(table.inputs for table in tables)))
    if down and not down.only_copies:
        require_equal((across.inputs, min(across.inputs, MAX_WIDTH)))
    result = Result((*x.shape[: -len(tables)], *(table.outputs for table in tables)), dtype)
    rows = Rows.of(result, across.outputs)
    work, run = max(rows.work, 16 * x.size), _longest_run(across.positions[0])
    is_copy = all(table.only_copies for table in tables) and x.dtype == dtype
    if is_copy and run[1] >= max(across.outputs // 2, 2 * isa.current().lanes):
        return launch(_pad_edges, x, down, across, run, rows, result, work=work)[0]
    kinds = _kinds(across.positions, isa.current().lanes)
    return launch(_resample, x, down, across, kinds, rows, result, work=work)[0]
