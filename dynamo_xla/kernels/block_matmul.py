"""Matmul with GGUF's quantised blocks, in integers.

The activations are rounded to 8 bits, with a scale for each group. A group of weights is then
unpacked into registers once, and multiplied with every row. Outputs lie along the lanes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dynamo_xla.block_formats import (
    ACTIVATION_LIMIT,
    FORMATS,
    NEGLIGIBLE,
    TILE,
    BlockFormat,
    Fields,
)
from dynamo_xla.kernels import isa, tiles
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    ceil_div,
    dot_quads,
    fma,
    lane_max,
    lane_sum,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    nearest_integer,
    splat,
    target,
    tasks,
    where,
)
from dynamo_xla.kernels.launch import Result, Size, launch, require_equal

_TASK_ROWS, _ROWS_ROUNDED_AT_ONCE = 64, 8
#: Enough tasks that threads end at about the same time, and the most words of weights in one.
_TASKS, _TASK_WORDS = 12, 1 << 15
_PREFETCHED_WORDS = 512
#: Reading a weight from memory takes as long as about so many multiply-adds.
_MEMORY_COST = 4


class _Sizes(NamedTuple):
    rows: Size
    blocks: Size
    tiles: Size
    task_tiles: Size


def _entry_words(form: BlockFormat) -> int:
    """A rounded group is its quads, its scale, and its sum."""
    return form.group // 4 + 2


def _tiles_at_once(target: isa.InstructionSet) -> int:
    return ceil_div(target.registers // 16 * target.lanes, TILE)


def _round_group(x: Pointer, entry: Pointer, form: BlockFormat) -> None:
    parts = [(x + at).load() for at in range(0, form.group, lanes())]
    peaks, spoiled = abs(parts[0]), parts[0] * 0.0
    for part in parts[1:]:
        peaks, spoiled = maximum(peaks, abs(part)), fma(part, 0.0, spoiled)
    peak = lane_max(peaks)
    inverse, total = where(peak > NEGLIGIBLE, ACTIVATION_LIMIT / peak, 0.0), splat(0.0)
    for at, part in enumerate(parts):
        integers = nearest_integer(part * inverse)
        (entry.view("int8") + at * lanes()).store(integers)
        total += integers.to_float()
    scale, total = peak * (1 / ACTIVATION_LIMIT) + lane_sum(spoiled), lane_sum(total)
    # The sum takes the weights' zero out of the integers, or else multiplies their offset.
    term = nearest_integer(total * -form.zero).as_float() if form.zero else total * scale
    entry[form.group // 4], entry[form.group // 4 + 1] = scale, term


def _fields(block: Pointer, lane: int, form: BlockFormat) -> Fields:
    return Fields(
        lambda at: (block + (form.first_word + at * TILE + lane)).load_bits(),
        lambda at: (block.view("float16") + (at * TILE + lane)).load(),
        Value.to_float,
    )


def _add_group(
    strips: Sequence[tuple[Fields, Pointer]],
    group: int,
    entries: Pointer,
    rows: Any,
    stride: int,
    form: BlockFormat,
) -> None:
    """Add one group's products to the sums of a few strips, each a vector of outputs."""
    count = form.group // 4
    quads = [[form.quad(fields, group, at) for at in range(count)] for fields, _ in strips]
    factors = [form.factors(fields, group) for fields, _ in strips]
    for row in loop(rows):
        entry = entries + row * _entry_words(form)
        x = [splat(entry[at].bits()) for at in range(count)]
        x_scale, term = entry[count], entry[count + 1]
        for (_, sums), own, (scale, offset) in zip(strips, quads, factors, strict=True):
            start = splat(term.bits()) if form.zero else splat(0.0).bits()
            dot = dot_quads([*zip(own, x, strict=True)], start, form.bits)
            total = fma(dot.to_float(), scale * x_scale, (sums + row * stride).load())
            (sums + row * stride).store(total if offset is None else fma(offset, term, total))


def _block_matmul(
    x: Pointer,
    weight: Pointer,
    out: Output,
    rounded: Pointer,
    sizes: _Sizes,
    *,
    name: str,
    has_one_row: bool,
) -> None:
    form, rows = FORMATS[name], 1 if has_one_row else sizes.rows
    per_block, entry_words = form.size // form.group, _entry_words(form)
    groups, at_once = sizes.blocks * per_block, _tiles_at_once(target())
    for (task,) in tasks(ceil_div(rows, _ROWS_ROUNDED_AT_ONCE)):
        first = task * _ROWS_ROUNDED_AT_ONCE
        for row in loop(first, minimum(first + _ROWS_ROUNDED_AT_ONCE, rows)):
            for place in loop(groups):
                entry = rounded + (place * rows + row) * entry_words
                _round_group(x + (row * groups + place) * form.group, entry, form)
    width, together = at_once * TILE, target().registers // 16
    sums = local((1 if has_one_row else _TASK_ROWS) * width)
    for down, across in tasks(ceil_div(rows, _TASK_ROWS), ceil_div(sizes.tiles, sizes.task_tiles)):
        row, first = down * _TASK_ROWS, across * sizes.task_tiles
        height = 1 if has_one_row else minimum(rows - row, _TASK_ROWS)
        for tile in loop(first, minimum(first + sizes.task_tiles, sizes.tiles), at_once):
            tiles.clear(sums, height * width)
            numbers = [minimum(tile + n, sizes.tiles - 1) for n in range(at_once)]
            for block in loop(sizes.blocks):
                starts = [weight + (n * sizes.blocks + block) * form.words for n in numbers]
                for start in starts:
                    for line in range(0, form.words, tiles.LINE):
                        (start + (line + _PREFETCHED_WORDS)).prefetch()
                strips = [
                    (_fields(starts[at // TILE], at % TILE, form), sums + at)
                    for at in range(0, width, lanes())
                ]
                for group in range(per_block):
                    entries = rounded + ((block * per_block + group) * rows + row) * entry_words
                    for at in range(0, len(strips), together):
                        _add_group(strips[at : at + together], group, entries, height, width, form)
            column = tile * TILE
            out.write(sums, width, row, column, height, minimum(out.stride - column, width))


def block_matmul(
    x: Array, weight: Array, name: str, outputs: int, dtype: Any, steps: tuple[Step, ...] = ()
) -> Array:
    """`x @ weight.T` for a packed weight of the format `name`, and then `steps`."""
    form, (rows, depth), (count, blocks, _) = FORMATS[name], x.shape, weight.shape
    require_equal(
        (weight.shape, (ceil_div(outputs, TILE), blocks, form.words)),
        (depth, blocks * form.size),
        (weight.dtype, np.int32),
    )
    at_once = _tiles_at_once(isa.current())
    task_tiles = min(ceil_div(count, _TASKS), ceil_div(_TASK_WORDS, blocks * form.words))
    return launch(
        *(_block_matmul, x, weight, Output.of((rows, outputs), dtype, steps)),
        Result([rows * depth // form.group * _entry_words(form)]),
        _Sizes(rows, blocks, count, ceil_div(task_tiles, at_once) * at_once),
        work=max(rows, _MEMORY_COST) * outputs * depth,
        name=name,
        has_one_row=rows == 1,
    )[0]
