"""The register tile at the heart of every matmul, and the copies that feed it.

A tile multiplies scalars of one operand, which can lie anywhere, by a *panel* of the other: a few
vectors for each step along the depth, the dimension that is summed over.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dynamo_xla.kernels.isa import InstructionSet
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    amx,
    ceil_div,
    dot_pairs,
    fma,
    iota,
    lanes,
    loop,
    minimum,
    splat,
    target,
    transpose,
    vectors,
    when,
)
from dynamo_xla.kernels.prefetch import Prefetcher

#: A multiple of every tile's height. Local buffers have a multiple of this many rows.
ROW_MULTIPLE = 24
#: The height of the tile that AMX's registers hold together.
AMX_ROWS = 2 * amx.SIDE
#: The float32 values in a cache line.
LINE = 16
#: The steps along the depth by which a panel is fetched ahead into the L1 cache.
_STEPS_AHEAD = 8
_STEPS_PER_PREFETCH = 16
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


def uses_amx(paired: bool, isa: InstructionSet) -> bool:
    return paired and isa.has_amx


def panel_cost(columns: int, count: int, isa: InstructionSet) -> float:
    """The time for so many columns in panels of `count` vectors, in columns at the peak rate."""
    width = count * isa.lanes
    return ceil_div(columns, width) * width / _EFFICIENCY[count]


def panel_vectors(columns: int, isa: InstructionSet, *, paired: bool = False) -> int:
    """The fastest width of a panel, in vectors."""
    if uses_amx(paired, isa):
        return min(ceil_div(columns, isa.lanes), 2)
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
    out_stride: int | None = None,
    paired: bool = False,
    meanwhile: Sequence[Prefetcher] = (),
) -> None:
    """`out = scalars @ panel`, or `+=`. `out` is a local buffer.

    `count` is the panel's width in vectors. With `paired`, each element is two bfloat16 values.
    The prefetchers take `prefetch_steps` steps.
    """
    width, multiply_add = count * lanes(), dot_pairs if paired else fma
    height = _height(count)
    panel_stride = width if panel_stride is None else panel_stride
    for first in loop(0, rows, height):
        numbers = (
            first + r if scalars.is_padded else minimum(first + r, rows - 1) for r in range(height)
        )
        starts = [scalars.data + number * scalars.row_stride for number in numbers]
        sums = [[Variable(splat(0.0)) for _ in range(count)] for _ in starts]
        for k in _prefetching(depth, meanwhile) if meanwhile else loop(depth):
            for at in range(0, width if meanwhile and width > LINE else 0, LINE):
                (panel + ((k + _STEPS_AHEAD) * panel_stride + at)).prefetch(1)
            columns = [(panel + k * panel_stride + v * lanes()).load() for v in range(count)]
            for start, row in zip(starts, sums, strict=True):
                scalar = splat(start[k * scalars.depth_stride])
                for total, column in zip(row, columns, strict=True):
                    total.set(multiply_add(column, scalar, total))
        totals = [total for row in sums for total in row]
        places = [
            out + (first + r) * (out_stride or width) + v * lanes()
            for r in range(height)
            for v in range(count)
        ]
        with when(accumulate):
            for place, total in zip(places, totals, strict=True):
                total.set(total + place.load())
        for place, total in zip(places, totals, strict=True):
            place.store(total)


def _height(count: int) -> int:
    return 8 if 9 * count < target().registers else 6


def prefetch_steps(rows: Any, depth: Any, count: int) -> Any:
    return ceil_div(rows, _height(count)) * ceil_div(depth, _STEPS_PER_PREFETCH)


def _prefetching(depth: Any, prefetchers: Sequence[Prefetcher]) -> Iterator[Value]:
    for first in loop(0, depth, _STEPS_PER_PREFETCH):
        for prefetcher in prefetchers:
            prefetcher.step()
        yield from loop(first, minimum(first + _STEPS_PER_PREFETCH, depth))


def amx_matmul(
    registers: Sequence[amx.Tile],
    out: Pointer,
    scalars: Strided,
    panel: Pointer,
    rows: Any,
    depth: Any,
    count: int,
    *,
    accumulate: Any,
    upcoming: Pointer,
) -> None:
    """`matmul_tiles` for pairs. Both operands must be zero from `depth` to the end of its line."""
    width, lefts, rights = count * amx.SIDE, registers[4:6], registers[6 : 6 + count]
    for first in loop(0, rows, AMX_ROWS):
        share = ceil_div(width, ceil_div(rows, AMX_ROWS))
        sums = [
            (registers[2 * r + c], out + ((first + r * amx.SIDE) * width + c * amx.SIDE))
            for r in range(2)
            for c in range(count)
        ]
        with when(accumulate):
            for total, place in sums:
                total.load(place, width)
        with when(~accumulate):
            for total, _ in sums:
                total.clear()
        for k in loop(0, depth, amx.SIDE):
            for at in loop(share):
                (upcoming + ((first // AMX_ROWS * depth + k) * share + at * LINE)).prefetch()
            for r, left in enumerate(lefts):
                corner = scalars.data + ((first + r * amx.SIDE) * scalars.row_stride + k)
                left.load(corner, scalars.row_stride)
                for c, right in enumerate(rights):
                    if r == 0:
                        right.load(panel + (k * width + c * amx.SIDE), width)
                    registers[2 * r + c].add_matmul(left, right)
        for total, place in sums:
            total.store(place, width)


def tail_at(start: Any, count: Any) -> Value:
    """The lanes of a vector from `start` that lie before `count`."""
    return iota() < minimum(count - start, lanes())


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
