"""Winograd's F(2x2, 3x3): a 3x3 convolution with 16 multiplications for four results, not 36.

Each of the 16 *points* is a matmul of transformed tiles and transformed filters. The transforms
turn infinities into NaN, so the direct kernel redoes a result that is not finite.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels import convolution, isa, tiles
from dynamo_xla.kernels.epilogue import Output
from dynamo_xla.kernels.extents import Extent
from dynamo_xla.kernels.filters import Filters, Weight
from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    ceil_div,
    fma,
    lane_sum,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    splat,
    tasks,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Buffer, Result, Size, launch, require_equal
from dynamo_xla.kernels.matmul import (
    Grid,
    Panels,
    Tiling,
    can_pair,
    launch_matmul,
    sum_block,
    tiling,
)
from dynamo_xla.kernels.operands import BLOCK_ROWS, BLOCK_STRIDE, Block
from dynamo_xla.kernels.prefetch import Region
from dynamo_xla.kernels.sliding import Axis, Sliding
from dynamo_xla.kernels.tiles import Strided

#: Along one axis, as [point, pixel of a tile], [point, tap] and [point, result].
_IMAGE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_RESULT = np.array([[1, 0], [1, 1], [1, -1], [0, -1]])
_POINTS, _TASK_COLUMNS = 16, 128
#: Below these, transforming the image or the filters costs more than the matmuls save.
MIN_CHANNELS, MIN_PIXELS = 32, 128
#: A weight's gradient transforms two images, and needs so many times more of each.
_GRADIENT_FACTORS = 4, 8


def pays(
    x: Array, other: Array, outputs: int, sliding: Sliding, *, for_gradient: bool = False
) -> bool:
    """`other` is the weight, or the gradient of the result."""
    of_channels, of_pixels = _GRADIENT_FACTORS if for_gradient else (1, 1)
    is_plain = all(
        (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) and axis.positions > 1
        for axis in (sliding.down, sliding.across)
    )
    is_large = (
        min(x.shape[-1], outputs) >= of_channels * MIN_CHANNELS
        and len(x) * sliding.positions >= of_pixels * MIN_PIXELS
    )
    return (
        is_plain
        and is_large
        and sliding.groups == 1
        and (for_gradient or not can_pair(0, x, other))
    )


def _of_tiles(axis: Axis) -> Axis:
    return axis._replace(stride=2, positions=ceil_div(axis.positions, 2))


class _Tiles(NamedTuple):
    """An image's transformed tiles, as [point, tile, channel]."""

    image: Buffer
    down: Axis
    across: Axis
    channels: Size
    #: [point, term] along one axis: the two pixels of a tile that make a point, and their factors.
    offsets: Buffer
    factors: Buffer
    #: Whether the matmul sums over tiles, as a weight's gradient does.
    depth_major: bool

    @classmethod
    def of(cls, x: Array, axes: Sequence[Axis], matrix: np.ndarray, *, depth_major: bool) -> Any:
        offsets = np.argsort(matrix == 0, kind="stable")[:, :2]
        terms = offsets.astype(np.int32), np.take_along_axis(matrix, offsets, 1).astype(np.float32)
        down, across = map(_of_tiles, axes)
        return cls(x, down, across, x.shape[-1], *terms, depth_major)

    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        if self.depth_major:
            self.pack(block, buffer, BLOCK_ROWS)
            return Strided(buffer, 1, BLOCK_ROWS, is_padded=True)
        self._copy(
            buffer, BLOCK_STRIDE, block.batch, block.index, block.count, block.k, block.depth
        )
        return Strided(buffer, BLOCK_STRIDE, is_padded=True)

    def regions(self, block: Block) -> list[Region]:
        return []

    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        self._copy(panel, width, block.batch, block.k, block.depth, block.index, block.count)

    def _terms(self, axis: Axis, point: Value, position: Value) -> list[tuple[Value, Value]]:
        """(pixel, factor). One in the padding is its nearest neighbour, times zero."""
        terms = []
        for term in (2 * point, 2 * point + 1):
            pixel = axis.first_tap(position) + self.offsets[term]
            nearest = minimum(maximum(pixel, 0), axis.size - 1)
            terms.append((nearest, where(pixel == nearest, self.factors[term], 0.0)))
        return terms

    def _copy(
        self,
        out: Pointer,
        stride: int,
        point: Value,
        first: Any,
        count: Any,
        start: Any,
        width: Any,
    ) -> None:
        down, across = self.down, self.across
        for row, n, y, x in convolution.positions(down, across, first, count):
            pairs = self._terms(down, point // 4, y), self._terms(across, point % 4, x)
            terms = [
                (self.image + (((n * down.size + v) * across.size + h) * self.channels), f * g)
                for (v, f), (h, g) in itertools.product(*pairs)
            ]
            for at, tail in vectors(width):
                total = splat(0.0)
                for pixel, factor in terms:
                    total = fma((pixel + (start + at)).load(tail), factor, total)
                (out + (row * stride + at)).store(total)


def _transformed(matrix: np.ndarray, grid: Sequence[Sequence[Any]]) -> list[Any]:
    """`matrix @ grid @ matrix.T`, flattened."""

    def weighted(factors: Sequence[float], row: Sequence[Any]) -> Any:
        first, *rest = (x * float(f) for f, x in zip(factors, row, strict=True) if f)
        return sum(rest, first)

    for _ in range(2):
        grid = [[weighted(factors, row) for row in grid] for factors in matrix]
    return [*itertools.chain(*grid)]


def _point_depth(channels: Any) -> Any:
    """Odd, so that a channel's 16 points fall in different cache sets."""
    return channels | 1


def _of_point(panels: Panels, point: Any, channels: Any) -> Panels:
    return panels._replace(data=panels.at(0, point * _point_depth(channels)))


def _pack_filters(filters: Filters, panels: Panels, count: Any) -> None:
    """As [panel, point, channel, output]. Each task writes whole cache lines."""
    taps, width = local(9 * lanes()), panels.width
    for p, line in tasks(count, ceil_div(width, tiles.LINE)):
        stop = minimum(minimum((line + 1) * tiles.LINE, width), filters.outputs - p * width)
        for at in loop(line * tiles.LINE, stop, lanes()):
            first = p * width + at
            for channel, tap, vector in filters.over_outputs(0, first, filters.outputs - first):
                (taps + filters.numbers[tap] * lanes()).store(vector)
                with when(tap == 8):
                    grid = [
                        [(taps + (3 * y + x) * lanes()).load() for x in range(3)] for y in range(3)
                    ]
                    for point, own in enumerate(_transformed(_FILTER, grid)):
                        (_of_point(panels, point, filters.channels).at(p, channel) + at).store(own)


def _winograd_matmul(
    image: _Tiles,
    filters: Filters,
    out: Output,
    checks: Pointer,
    scratch: Pointer,
    shape: tuple[Size, Size, Size],
    sizes: Tiling,
    *,
    count: int,
) -> None:
    total, height, length = shape
    panels = Panels(scratch, count, _POINTS * _point_depth(filters.channels))
    width, panel_count = panels.width, ceil_div(filters.outputs, panels.width)
    _pack_filters(filters, panels, panel_count)
    area = BLOCK_ROWS * _TASK_COLUMNS + tiles.LINE  # in different cache sets
    sums, buffer = local(_POINTS * area), local(BLOCK_ROWS * BLOCK_STRIDE)
    blocks = ceil_div(panel_count, sizes.task_panels), ceil_div(total, sizes.task_rows)
    for across, down in tasks(*blocks):
        first, p = down * sizes.task_rows, across * sizes.task_panels
        rows, own = (
            minimum(total - first, sizes.task_rows),
            minimum(panel_count - p, sizes.task_panels),
        )
        for point in loop(_POINTS):
            block = Block(point, first, rows, 0, filters.channels)
            theirs = _of_point(panels, point, filters.channels).starting_at(p)
            sum_block(image, block, theirs, own, sums + point * area, buffer, paired=False)
        check = Variable(splat(0.0))
        for row, n, y, x in convolution.positions(image.down, image.across, first, rows):
            for at in loop(0, minimum(filters.outputs - p * width, own * width), lanes()):
                column = p * width + at
                place = sums + ((at // width * BLOCK_ROWS + row) * width + at % width)
                grid = [[(place + (4 * i + j) * area).load() for j in range(4)] for i in range(4)]
                tail = tiles.tail_at(column, filters.outputs)
                for number, result in enumerate(_transformed(_RESULT.T, grid)):
                    (buffer + number * lanes()).store(result)
                    check.set(fma(where(tail, result, 0.0), 0.0, check))
                for corner in loop(4):
                    v, h = 2 * y + corner // 2, 2 * x + corner % 2
                    with when((v < height) & (h < length)):
                        start = out.start_of((n * height + v) * length + h)
                        out.put((buffer + corner * lanes()).load(), start, column, tail)
        checks[down * blocks[0] + across] = lane_sum(check)


def _unless_finite(x: Array, sliding: Sliding, check: Array) -> Sliding:
    """A geometry whose batch is empty if `check` is finite."""
    return sliding._replace(
        images=Extent(jnp.where(jnp.isfinite(check), 0, sliding.true_images(x)))
    )


def convolve(x: Array, weight: Weight, sliding: Sliding, out: Output) -> Array:
    weight.require(x, sliding, out.stride)
    require_equal((weight.stored_taps, 9))
    out.require(len(x) * sliding.positions)
    image = _Tiles.of(x, sliding[:2], _IMAGE, depth_major=False)
    each, channels = image.down.positions * image.across.positions, x.shape[-1]
    count = tiles.panel_vectors(out.stride, isa.current())
    width, grid = count * isa.current().lanes, Grid(1, len(x) * each, out.stride, channels, 0, 0)
    sizes = tiling(grid._replace(depth=_POINTS * channels), width, most_columns=_TASK_COLUMNS)
    panels = ceil_div(out.stride, width)
    checks = jnp.zeros(
        ceil_div(grid.rows, sizes.task_rows) * ceil_div(panels, sizes.task_panels), np.float32
    )
    y, checks, _ = launch(
        *(_winograd_matmul, image, Filters.of(weight, 1, paired=False), out),
        Result(checks.shape, overwrites=checks),
        Result([_POINTS * panels * width * _point_depth(channels)]),
        (sliding.true_images(x) * each, sliding.down.positions, sliding.across.positions),
        sizes,
        work=_POINTS * grid.rows * out.stride * channels,
        count=count,
    )
    return convolution.convolve(x, weight, _unless_finite(x, sliding, checks.sum()), out.over(y))


def weight_gradient(grad: Array, x: Array, sliding: Sliding) -> Array:
    """The gradient of `convolve`'s weight, in float32 and in OIHW."""
    sliding.require(x)
    down, across = (axis._replace(size=axis.positions, padding=0) for axis in sliding[:2])
    require_equal((grad.shape[:3], (len(x), down.size, across.size)))
    image = _Tiles.of(x, sliding[:2], _IMAGE, depth_major=True)
    grads = _Tiles.of(grad, (down, across), _RESULT, depth_major=True)
    each, channels, outputs = (
        image.down.positions * image.across.positions,
        x.shape[-1],
        grad.shape[-1],
    )
    grid = Grid(_POINTS, channels, outputs, len(x) * each, outputs, 0)
    true = grid._replace(depth=sliding.true_images(x) * each)
    out = Output.of((4, 4, outputs, channels), np.float32)
    points = launch_matmul(image, grads, out, grid, true, paired=False, transposed=True)
    taps = jnp.stack(_transformed(_FILTER.T, [[*row] for row in points]), -1)
    check = points.sum()
    direct = convolution.weight_gradient(grad, x, _unless_finite(x, sliding, check))
    return jnp.where(jnp.isfinite(check), taps.reshape(direct.shape), direct)
