"""Matmul with 4-bit weights in ATen's blocks, which are dequantised in registers or in cache.

A block holds `2 * half` outputs. For each step along the depth it has `half` bytes: the low
nibbles are its first outputs, and the high ones the rest. A weight is
`(nibble - 8) * scale + zero`, with a scale and a zero for each output and each group of steps.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.kernels import isa, tiles
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    any_lane,
    ceil_div,
    fma,
    lanes,
    local,
    loop,
    minimum,
    splat,
    target,
    tasks,
    unzip,
    when,
)
from dynamo_xla.kernels.launch import Buffer, Size, launch, require_equal
from dynamo_xla.kernels.operands import BLOCK_ROWS

#: Every group size divides the depth of a panel.
PANEL_DEPTH = 256
_PREFETCHED_BYTES = 2048


class Weight(NamedTuple):
    nibbles: Buffer
    #: [group, output, 2].
    scales_and_zeros: Buffer
    outputs: Size
    depth: Size
    group_size: Size
    #: Given at run time. LLVM would apply a constant to the bytes, and so widen them twice.
    low_nibble: Size = 15

    def factors(self, block: Value, half: int, k: Value) -> list[tuple[Value, Value]]:
        """The scales and zeros of the group that has step `k`, for each vector of the block."""
        pairs = self.scales_and_zeros + (k // self.group_size * self.outputs + block * 2 * half) * 2
        starts = (pairs + 2 * c for c in range(0, 2 * half, lanes()))
        return [unzip(start.load(), (start + lanes()).load()) for start in starts]

    def bytes_at(self, block: Value, half: int, k: Value) -> list[Value]:
        place = self.nibbles + (block * self.depth + k) * half
        (place + _PREFETCHED_BYTES).prefetch()
        return [(place + c).load_bits() for c in range(0, half, lanes())]

    def steps(
        self, block: Value, half: int, start: Any, stop: Any
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loop along the depth, with the block's weights at each step."""
        for first in loop(start, stop, self.group_size):
            factors = self.factors(block, half, first)
            for k in loop(first, first + self.group_size):
                bytes_ = self.bytes_at(block, half, k)
                nibbles = [*(x & 15 for x in bytes_), *(x >> 4 for x in bytes_)]
                yield (
                    k,
                    [
                        fma((x - 8).to_float(), *pair)
                        for x, pair in zip(nibbles, factors, strict=True)
                    ],
                )


def _add_group(
    totals: list[Variable], x: Pointer, weight: Weight, block: Value, first: Value, half: int
) -> None:
    """Add one group's share of a row. Its scales and zeros are applied once, to sums of nibbles."""
    lows, wholes = ([Variable(splat(0.0)) for _ in range(0, half, lanes())] for _ in range(2))
    added = Variable(splat(0.0))
    for k in loop(first, first + weight.group_size):
        value = splat(x[k])
        added.set(added + value)
        for low, whole, bytes_ in zip(lows, wholes, weight.bytes_at(block, half, k), strict=True):
            low.set(fma((bytes_ & weight.low_nibble).to_float(), value, low))
            whole.set(fma(bytes_.to_float(), value, whole))
    highs = ((whole - low) * (1 / 16) for low, whole in zip(lows, wholes, strict=True))
    factors = weight.factors(block, half, first)
    for total, own, (scale, zero) in zip(totals, [*lows, *highs], factors, strict=True):
        total.set(fma(fma(added, -8.0, own), scale, fma(added, zero, total)))


def _int4_matvec(x: Pointer, weight: Weight, out: Output, *, half: int, rows: int) -> None:
    count = 2 * half // lanes()
    for (block,) in tasks(weight.outputs // (2 * half)):
        sums = [[Variable(splat(0.0)) for _ in range(count)] for _ in range(rows)]
        is_left: Any = True
        if rows == 1:  # with more, the rows share the work of dequantising
            for first in loop(0, weight.depth, weight.group_size):
                _add_group(sums[0], x, weight, block, first, half)
            # That turns infinities into NaN, and overflows sooner.
            is_left = any_lane(sum((total * 0.0 for total in sums[0]), splat(0.0)) != 0.0)
        with when(is_left):
            for total in itertools.chain(*sums):
                total.set(0.0)
            for k, weights in weight.steps(block, half, 0, weight.depth):
                for row, own in enumerate(sums):
                    for total, vector in zip(own, weights, strict=True):
                        total.set(fma(vector, x[row * weight.depth + k], total))
        tile = local(rows * 2 * half)
        for at, total in enumerate(total for own in sums for total in own):
            (tile + at * lanes()).store(total)
        out.write(tile, 2 * half, 0, block * 2 * half, rows, 2 * half)


def _int4_matmul(x: Pointer, weight: Weight, out: Output, rows: Value, *, half: int) -> None:
    count = min(target().registers // 8, 2 * half // lanes())
    panel, sums, width = (
        local(PANEL_DEPTH * 2 * half),
        local(BLOCK_ROWS * 2 * half),
        count * lanes(),
    )
    for down, block in tasks(ceil_div(rows, BLOCK_ROWS), weight.outputs // (2 * half)):
        row = down * BLOCK_ROWS
        height = minimum(rows - row, BLOCK_ROWS)
        for start in loop(0, weight.depth, PANEL_DEPTH):
            depth = minimum(weight.depth - start, PANEL_DEPTH)
            for k, weights in weight.steps(block, half, start, start + depth):
                for at, vector in enumerate(weights):
                    (panel + (k - start) * 2 * half + at * lanes()).store(vector)
            scalars = tiles.Strided(x + row * weight.depth + start, weight.depth)
            for column in loop(0, 2 * half, width):
                tiles.matmul_tiles(
                    *(sums + column * BLOCK_ROWS, scalars, panel + column, height, depth, count),
                    accumulate=start > 0,
                    panel_stride=2 * half,
                )
        for column in loop(0, 2 * half, width):
            out.write(
                sums + column * BLOCK_ROWS, width, row, block * 2 * half + column, height, width
            )


def int4_matmul(
    x: Array,
    nibbles: Array,
    scales_and_zeros: Array,
    block: int,
    dtype: Any,
    steps: tuple[Step, ...] = (),
) -> Array:
    """`block` must divide the outputs, and the group size both `PANEL_DEPTH` and the depth."""
    (rows, depth), (groups, outputs, _) = x.shape, scales_and_zeros.shape
    require_equal(
        (2 * nibbles.size, outputs * depth),
        (scales_and_zeros.shape[2], 2),
        (outputs % block, 0),
        (depth % groups, 0),
        (PANEL_DEPTH % (depth // groups), 0),
    )
    weight = Weight(nibbles, scales_and_zeros, outputs, depth, depth // groups)
    arguments = x.astype(np.float32), weight, Output.of((rows, outputs), dtype, steps)
    settings: dict[str, Any] = {"work": max(rows, 4) * outputs * depth, "half": block // 2}
    if rows * block // isa.current().lanes <= isa.current().registers // 2:
        return launch(_int4_matvec, *arguments, rows=rows, **settings)[0]
    return launch(_int4_matmul, *arguments, rows, **settings)[0]
