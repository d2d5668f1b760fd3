"""The queries that flash attention works on at once, and their matmuls with keys and values.

Queries lie along the vector lanes, so the softmax needs no sum across a vector, and keys and
values are read where they lie. The heads that share a key head share a tile too.
"""

from collections.abc import Iterator
from typing import Any

from dynamo_xla.kernels import tiles
from dynamo_xla.kernels.heads import Heads, Operands
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    ceil_div,
    lanes,
    local,
    loop,
    maximum,
    minimum,
    vectors,
    where,
)
from dynamo_xla.kernels.tiles import ROW_MULTIPLE, Strided

#: The keys whose scores exist at once.
KEY_BLOCK = 96
MINUS_INFINITY = float("-inf")
#: Half of a bfloat16's last place, in the bits of a float32.
_HALF = 1 << 15


class Tile:
    """The queries of one key head that lie side by side in a few vectors."""

    def __init__(
        self, given: Operands, batch: Value, head: Value, number: Value, count: int, room: int
    ) -> None:
        self.given, self.batch, self.head, self.vectors, self.room = given, batch, head, count, room
        self.width = count * lanes()
        first = number * self.width
        self.count = minimum(given.queries * given.group - first, self.width)
        self._heads, self._positions = local(self.width, "int32"), local(self.width, "int32")
        for lane in loop(self.width):
            flat = first + minimum(lane, self.count - 1)  # spare lanes repeat the last query
            self._positions[lane] = flat // given.group
            self._heads[lane] = head * given.group + flat % given.group
        self.keys = given.keys if given.ends is None else given.ends[batch]
        if given.is_causal:
            self.keys = minimum(self.keys, self._positions[self.width - 1] + 1)
        self._queries, self._scores = self._packed_queries(), self.buffer(KEY_BLOCK)

    def _packed_queries(self) -> Pointer:
        return self.transposed(self.given.query, self.given.scale)

    def buffer(self, rows: int) -> Pointer:
        return local((rows + ROW_MULTIPLE) * self.width)

    def columns(self) -> range:
        return range(0, self.width, lanes())

    def row_of(self, array: Heads, lane: Value) -> Pointer:
        return array.at(self.batch, self._heads[lane], self._positions[lane])

    def reader(self, array: Heads, start: Any = 0, factor: Any = None) -> tiles.Reader:
        def read(lane: Value, column: Value, tail: Tail) -> Value:
            vector = (self.row_of(array, lane) + (start + column)).load(tail)
            return vector if factor is None else vector * factor

        return read

    def transposed(self, array: Heads, factor: Any = None) -> Pointer:
        """These queries' rows of an array, as [feature, query]."""
        out = self.buffer(self.room)
        tiles.copy_transposed(
            out, self.width, self.reader(array, 0, factor), self.width, array.features
        )
        return out

    def write(self, array: Heads, by_feature: Pointer, factors: Pointer) -> None:
        """The inverse of `transposed`, with a factor for each query."""
        rows = local(self.width * self.room)
        tiles.copy_transposed(
            rows, self.room, tiles.reader(by_feature, self.width), array.features, self.width
        )
        for lane in loop(self.count):
            out, factor = self.row_of(array, lane), factors[lane]
            for column, tail in vectors(array.features):
                (out + column).store((rows + lane * self.room + column).load() * factor, tail)

    def key_blocks(self) -> Iterator[tuple[Value, Value, Strided, Strided]]:
        """Loop over blocks, as (first key, count, keys, values)."""
        for start in loop(0, self.keys, KEY_BLOCK):
            count = minimum(self.keys - start, KEY_BLOCK)
            keys, values = (
                self._block(x, start, count) for x in (self.given.key, self.given.value)
            )
            yield start, count, keys, values

    def _corner(self, array: Heads, start: Value) -> Pointer:
        slot = self.batch if self.given.slots is None else self.given.slots[self.batch]
        corner = array.at(slot, self.head, start)
        # A cache may hold bfloat16 as integers.
        return corner if corner.dtype == "float32" else corner.view(self.given.query.data.dtype)

    def _block(self, array: Heads, start: Value, count: Value) -> Strided:
        corner = self._corner(array, start)
        if corner.dtype == "float32":
            return Strided(corner, array.strides[2])
        widened = local(KEY_BLOCK * self.room)
        tiles.copy(
            widened, self.room, tiles.reader(corner, array.strides[2]), count, array.features
        )
        return Strided(widened, self.room)

    def scores(self, start: Value, count: Value, keys: Strided) -> Pointer:
        """[key, query] for one block, masked."""
        given, scores, mask = self.given, self._scores, self.given.mask
        if mask is not None:
            tiles.copy_transposed(scores, self.width, self.reader(mask, start), self.width, count)
        self._multiply(keys, count, accumulate=mask is not None)
        if given.is_causal:
            for key in loop(maximum(self._positions[0] + 1 - start, 0), count):
                for column in self.columns():
                    place = scores + key * self.width + column
                    is_hidden = (self._positions + column).load_bits() < start + key
                    place.store(where(is_hidden, MINUS_INFINITY, place.load()))
        return scores

    def _multiply(self, keys: Strided, count: Value, *, accumulate: bool) -> None:
        operands = keys, self._queries, count, self.given.query.features
        tiles.matmul_tiles(self._scores, *operands, self.vectors, accumulate=accumulate)

    def add_over_keys(
        self, out: Pointer, rows: Strided, features: Value, weights: Pointer, count: Value
    ) -> None:
        """`out[feature, query] += rows[key, feature] * weights[key, query]`."""
        columns = Strided(rows.data, 1, rows.row_stride)
        tiles.matmul_tiles(out, columns, weights, features, count, self.vectors, accumulate=True)


class PairedTile(Tile):
    """For the forward pass with bfloat16 dot products. As in eager, the weights are rounded."""

    def _packed_queries(self) -> Pointer:
        def read(lane: Value, column: Value, tail: Tail) -> Value:
            return (self.row_of(self.given.query, lane).view("float32") + column).load(tail)

        out = self.buffer(self.room)
        tiles.copy_transposed(out, self.width, read, self.width, self.given.query.features >> 1)
        return out

    def _block(self, array: Heads, start: Value, count: Value) -> Strided:
        return Strided(self._corner(array, start), array.strides[2])

    def _multiply(self, keys: Strided, count: Value, *, accumulate: bool) -> None:
        products = self.buffer(KEY_BLOCK) if accumulate else self._scores
        words = Strided(keys.data.view("float32"), keys.row_stride >> 1)
        depth = self.given.query.features >> 1
        tiles.matmul_tiles(products, words, self._queries, count, depth, self.vectors, paired=True)
        for at in loop(0, count * self.width, lanes()):
            scaled = (products + at).load() * self.given.scale
            (self._scores + at).store(scaled + (self._scores + at).load() if accumulate else scaled)

    def add_over_keys(
        self, out: Pointer, rows: Strided, features: Value, weights: Pointer, count: Value
    ) -> None:
        """A word holds two keys. An odd last one is paired with zeros. Overwrites `weights`."""
        pairs, words = ceil_div(count, 2), local(KEY_BLOCK // 2 * self.room)
        for pair in loop(pairs):
            keys, is_whole = (2 * pair, minimum(2 * pair + 1, count - 1)), 2 * pair + 1 < count
            for at, tail in vectors(features):
                low, high = ((rows.data + (k * rows.row_stride + at)).load_bits(tail) for k in keys)
                word = low | where(is_whole, high << 16, 0)
                (words + (pair * self.room + at)).store(word.as_float())
            for column in self.columns():
                low, high = ((weights + (k * self.width + column)).load().bits() for k in keys)
                word = (low + _HALF) >> 16 | where(is_whole, (high + _HALF) >> 16 << 16, 0)
                (weights + (pair * self.width + column)).store(word.as_float())
        tiles.matmul_tiles(
            *(out, Strided(words, 1, self.room), weights, features, pairs, self.vectors),
            accumulate=True,
            paired=True,
        )
