"""The operands of a matmul, and how blocks of them are copied into the form that a tile reads.

An operand has an *index*, which survives into the result, and the depth. Depths count 32-bit
words: with bfloat16 dot products, a word is a pair of neighbours along the depth.
"""

from typing import Any, NamedTuple, Protocol

from jax import Array

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.extents import place_of
from dynamo_xla.kernels.language import Pointer, Tail, Value, target
from dynamo_xla.kernels.launch import Buffer, Size, require_equal
from dynamo_xla.kernels.prefetch import Region
from dynamo_xla.kernels.tiles import Strided

#: A block of the streamed operand, at most. It stays in the L2 cache, beside a block of a panel.
BLOCK_ROWS, BLOCK_DEPTH = 96, 512
#: Of a block's copy. The extra line keeps its rows in different cache sets, and takes overruns.
BLOCK_STRIDE = BLOCK_DEPTH + tiles.LINE
#: How many rows ahead a copy asks for memory that it reads across the grain.
_ROWS_AHEAD = 8


class Block(NamedTuple):
    """Part of one matrix of a batch: `count` indices from `index`, at `depth` words from `k`."""

    batch: Any
    index: Any
    count: Any
    k: Any
    depth: Any


class Streamed(Protocol):
    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        """The block as float32 words: where it lies, or else copied into `buffer`."""

    def regions(self, block: Block) -> list[Region]:
        """What `scalars` reads of the block, as far as prefetching that pays."""


class Packed(Protocol):
    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        """Write the block's rows of a panel. Columns past its count may be left as they are."""


class Scaling(NamedTuple):
    """Dequantisation of a matrix of integers: `(value - zero) * scale`, for groups along a row."""

    #: In float32, as [row, group].
    scales: Buffer
    zeros: Buffer
    groups: Size
    #: A multiple of a cache line, unless a row is one group.
    group_size: Size

    def require(self, matrix: Array) -> None:
        rows, length = matrix.shape
        require_equal(
            *((each.shape, (rows, self.groups)) for each in (self.scales, self.zeros)),
            (self.groups * self.group_size, length),
            (self.group_size % tiles.LINE if self.groups > 1 else 0, 0),
        )

    def factors(self, row: Any, group: Any) -> tuple[Value, Value]:
        return self.zeros[row * self.groups + group], self.scales[row * self.groups + group]


class Dense(NamedTuple):
    """A batch of matrices in memory."""

    data: Buffer
    #: From one stored row to the next, and from one matrix to the next, in elements.
    stride: Size
    batch_stride: Size
    #: Whether it is stored as [depth, index], rather than as [index, depth].
    depth_major: bool
    paired: bool
    #: The stored rows that take part, if they are not the first ones.
    places: Buffer = None
    #: Only if it is not `depth_major`.
    scaling: Scaling | None = None

    def _row(self, block: Block, number: Any) -> Pointer:
        row = place_of(self.places, number)
        return self.data + (block.batch * self.batch_stride + row * self.stride)

    def _reader(self, block: Block) -> tiles.Reader:
        def by_index(row: Value, k: Value, tail: Tail) -> Value:
            start, k = self._row(block, block.index + row), block.k + k
            vector = ((start.view("float32") if self.paired else start) + k).load(tail)
            if self.scaling is None:
                return vector
            zero, scale = self.scaling.factors(block.index + row, k // self.scaling.group_size)
            return (vector - zero) * scale

        def by_depth(k: Value, column: Value, tail: Tail) -> Value:
            numbers = [(block.k + k) * 2 + n for n in (0, 1)] if self.paired else [block.k + k]
            rows = [self._row(block, number) + (block.index + column) for number in numbers]
            for row in rows:
                (row + _ROWS_AHEAD * len(rows) * self.stride).prefetch()
            if not self.paired:
                return rows[0].load(tail)
            return (rows[0].load_bits(tail) | rows[1].load_bits(tail) << 16).as_float()

        return by_depth if self.depth_major else by_index

    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        read, for_amx = self._reader(block), tiles.uses_amx(self.paired, target())
        has_words = self.paired or self.data.dtype == "float32"
        if self.depth_major:
            tiles.copy_transposed(buffer, BLOCK_STRIDE, read, block.depth, block.count)
        elif for_amx or self.places is not None or not has_words:
            tiles.copy(buffer, BLOCK_STRIDE, read, block.count, block.depth)
        else:
            corner = self._row(block, block.index).view("float32") + block.k
            return Strided(corner, self.stride >> int(self.paired))
        return Strided(buffer, BLOCK_STRIDE, is_padded=True)

    def regions(self, block: Block) -> list[Region]:
        if self.places is not None:
            return []
        k, depth = (x << int(self.paired) for x in (block.k, block.depth))
        if self.depth_major:
            return [Region(self._row(block, k) + block.index, block.count, depth, self.stride)]
        return [Region(self._row(block, block.index) + k, depth, block.count, self.stride)]

    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        if self.depth_major:
            tiles.copy(panel, width, self._reader(block), block.depth, block.count)
        else:
            tiles.copy_transposed(panel, width, self._reader(block), block.count, block.depth)
