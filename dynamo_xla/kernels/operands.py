"""The operands of a matmul, and how blocks of them are copied into the form that a tile reads.

An operand has an *index*, which survives into the result, and the depth. Depths count 32-bit
words: with bfloat16 dot products, a word is a pair of neighbours along the depth.
"""

from typing import Any, NamedTuple, Protocol

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.language import Pointer, Tail, Value
from dynamo_xla.kernels.launch import Buffer, Size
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


class Packed(Protocol):
    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        """Write the block's rows of a panel. Columns past its count may be left as they are."""


class Dense(NamedTuple):
    """A batch of matrices in memory."""

    data: Buffer
    #: From one stored row to the next, and from one matrix to the next, in elements.
    stride: Size
    batch_stride: Size
    #: Whether it is stored as [depth, index], rather than as [index, depth].
    depth_major: bool
    paired: bool

    def _corner(self, block: Block) -> Pointer:
        k = block.k * 2 if self.paired else block.k
        row, column = (k, block.index) if self.depth_major else (block.index, k)
        return self.data + (block.batch * self.batch_stride + row * self.stride + column)

    def _reader(self, block: Block) -> tiles.Reader:
        corner = self._corner(block)

        def by_index(row: Value, k: Value, tail: Tail) -> Value:
            start = corner + row * self.stride
            return ((start.view("float32") if self.paired else start) + k).load(tail)

        def by_depth(k: Value, column: Value, tail: Tail) -> Value:
            start = corner + ((k * 2 if self.paired else k) * self.stride + column)
            rows = [start, start + self.stride] if self.paired else [start]
            for row in rows:
                (row + _ROWS_AHEAD * len(rows) * self.stride).prefetch()
            if not self.paired:
                return start.load(tail)
            return (rows[0].load_bits(tail) | rows[1].load_bits(tail) << 16).as_float()

        return by_depth if self.depth_major else by_index

    def scalars(self, block: Block, buffer: Pointer) -> Strided:
        if self.depth_major:
            tiles.copy(buffer, BLOCK_ROWS, self._reader(block), block.depth, block.count)
            return Strided(buffer, 1, BLOCK_ROWS, is_padded=True)
        if self.paired:
            return Strided(self._corner(block).view("float32"), self.stride // 2)
        if self.data.dtype == "float32":
            return Strided(self._corner(block), self.stride)
        tiles.copy(buffer, BLOCK_STRIDE, self._reader(block), block.count, block.depth)
        return Strided(buffer, BLOCK_STRIDE, is_padded=True)

    def pack(self, block: Block, panel: Pointer, width: int) -> None:
        if self.depth_major:
            tiles.copy(panel, width, self._reader(block), block.depth, block.count)
        else:
            tiles.copy_transposed(panel, width, self._reader(block), block.count, block.depth)
