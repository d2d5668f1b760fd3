"""The register tile at the heart of every matmul, and the copies that feed it.

A tile multiplies scalars of one operand, which can lie anywhere, by a *panel* of the other: a few
vectors for each step along the depth, the dimension that is summed over.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynamo_xla.kernels.isa import InstructionSet
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    ceil_div,
    dot_pairs,
    fma,
    lanes,
    loop,
    minimum,
    splat,
    target,
    transpose,
    vectors,
    when,
)

#: A multiple of every tile's height. Local buffers have a multiple of this many rows.
ROW_MULTIPLE = 24
#: The float32 values in a cache line.
LINE = 16
#: Of the processor's peak, by the vectors in a panel. A narrow tile loads more for each FMA.
_EFFICIENCY = {1: 0.7, 2: 0.92, 3: 0.98, 4: 1.0}

#: From a row, a column and a tail, to the vector that starts there.
Reader = Callable[[Value, Value, Tail], Value]


class Strided(NamedTuple):
    """A matrix of scalars: element (row, k) is at `row * row_stride + k * depth_stride`."""

    data: Pointer
    row_stride: Any
    depth_stride: Any = 1
    #: Whether it may be read up to the next `ROW_MULTIPLE`, as a local buffer may.
    is_padded: bool = False


def panel_cost(columns: int, count: int, isa: InstructionSet) -> float:
    """The time for so many columns in panels of `count` vectors, in columns at the peak rate."""
    width = count * isa.lanes
    return ceil_div(columns, width) * width / _EFFICIENCY[count]


def panel_vectors(columns: int, isa: InstructionSet) -> int:
    """The fastest width of a panel, in vectors."""
    return min(range(1, isa.registers // 8 + 1), key=lambda count: panel_cost(columns, count, isa))


def matmul_tiles(
    out: Pointer,
    scalars: Strided,
    panel: Pointer,
    rows: Any,
    depth: Any,
    count: int,
    *,
    accumulate: Any = False,
    panel_stride: Any = None,
    paired: bool = False,
    prefetch: bool = False,
) -> None:
    """`out = scalars @ panel`, or `+=`. `out` is a local buffer, as wide as the panel.

    `count` is the panel's width in vectors. With `paired`, each element is two bfloat16 values.
    """
    width, multiply_add = count * lanes(), dot_pairs if paired else fma
    height = 8 if 9 * count < target().registers else 6
    panel_stride = width if panel_stride is None else panel_stride
    for first in loop(0, rows, height):
        numbers = (
            first + r if scalars.is_padded else minimum(first + r, rows - 1) for r in range(height)
        )
        starts = [scalars.data + number * scalars.row_stride for number in numbers]
        sums = [[Variable(splat(0.0)) for _ in range(count)] for _ in starts]
        for k in (
            _prefetching(depth, starts, height * scalars.row_stride) if prefetch else loop(depth)
        ):
            columns = [(panel + k * panel_stride + v * lanes()).load() for v in range(count)]
            for start, row in zip(starts, sums, strict=True):
                scalar = splat(start[k * scalars.depth_stride])
                for total, column in zip(row, columns, strict=True):
                    total.set(multiply_add(column, scalar, total))
        totals = [total for row in sums for total in row]
        places = [out + first * width + i * lanes() for i in range(len(totals))]
        with when(accumulate):
            for place, total in zip(places, totals, strict=True):
                total.set(total + place.load())
        for place, total in zip(places, totals, strict=True):
            place.store(total)


def _prefetching(depth: Any, rows: Sequence[Pointer], distance: Any) -> Any:
    """Loop over the depth, while the next tile's rows come from memory."""
    for line in loop(0, depth, LINE):
        for row in rows:
            (row + (line + distance)).prefetch()
        yield from loop(line, minimum(line + LINE, depth))


def copy(out: Pointer, out_stride: Any, read: Reader, rows: Any, columns: Any) -> None:
    """Copy a matrix into a buffer whose rows have room for whole vectors."""
    for row in loop(rows):
        for column, tail in vectors(columns):
            (out + row * out_stride + column).store(read(row, column, tail))


def transposed_vectors(read: Reader, rows: Any, columns: Any) -> Any:
    """Loop over a matrix's columns, as (column, first row, vector down the column).

    Past the last row it repeats that row, and past the last column it gives a few more of zeros.
    """
    for row in loop(0, rows, lanes()):
        numbers = [minimum(row + r, rows - 1) for r in range(lanes())]
        for column, tail in vectors(columns):
            square = transpose([read(number, column, tail) for number in numbers])
            for c, vector in enumerate(square):
                yield column + c, row, vector


def copy_transposed(out: Pointer, out_stride: Any, read: Reader, rows: Any, columns: Any) -> None:
    """Transpose a matrix into a buffer that has room for whole vectors in both directions."""
    for column, row, vector in transposed_vectors(read, rows, columns):
        (out + column * out_stride + row).store(vector)


def reader(matrix: Pointer, stride: Any) -> Reader:
    return lambda row, column, tail: (matrix + row * stride + column).load(tail)


def clear(out: Pointer, count: Any) -> None:
    """Zero a multiple of a vector."""
    for start in loop(0, count, lanes()):
        (out + start).store(0.0)
