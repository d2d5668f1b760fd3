"""Flash attention, forward and backward, with masks, causal bands, grouped heads and a KV cache.

Queries lie along the vector lanes, so the softmax needs no sum across a vector, and keys and
values are read where they lie. The heads that share a key head share a tile too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import few_queries, isa, tiles
from dynamo_xla.kernels.extents import leading, within
from dynamo_xla.kernels.heads import MAX_FEATURES, Heads, Operands, finite_peak
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    ceil_div,
    fma,
    interleaved,
    lane_sum,
    lanes,
    local,
    log,
    loop,
    maximum,
    minimum,
    short_exp,
    splat,
    tasks,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.tiles import ROW_MULTIPLE, Strided

#: The keys whose scores exist at once.
_KEY_BLOCK = 96
_MINUS_INFINITY = float("-inf")


class _Tile:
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
        self._queries, self._scores = (
            self.transposed(given.query, given.scale),
            self.buffer(_KEY_BLOCK),
        )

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
        """Loop over blocks, as (first key, count, keys, values), with both in float32."""
        for start in loop(0, self.keys, _KEY_BLOCK):
            count = minimum(self.keys - start, _KEY_BLOCK)
            keys, values = (
                self._block(x, start, count) for x in (self.given.key, self.given.value)
            )
            yield start, count, keys, values

    def _block(self, array: Heads, start: Value, count: Value) -> Strided:
        slot = self.batch if self.given.slots is None else self.given.slots[self.batch]
        corner = array.at(slot, self.head, start)
        if corner.dtype == "float32":
            return Strided(corner, array.strides[2])
        # A cache may hold bfloat16 as integers.
        corner, widened = corner.view(self.given.query.data.dtype), local(_KEY_BLOCK * self.room)
        tiles.copy(
            widened, self.room, tiles.reader(corner, array.strides[2]), count, array.features
        )
        return Strided(widened, self.room)

    def scores(self, start: Value, count: Value, keys: Strided) -> Pointer:
        """[key, query] for one block, masked."""
        given, scores, mask = self.given, self._scores, self.given.mask
        if mask is not None:
            tiles.copy_transposed(scores, self.width, self.reader(mask, start), self.width, count)
        features = given.query.features
        tiles.matmul_tiles(
            scores, keys, self._queries, count, features, self.vectors, accumulate=mask is not None
        )
        if given.is_causal:
            for key in loop(maximum(self._positions[0] + 1 - start, 0), count):
                for column in self.columns():
                    place = scores + key * self.width + column
                    is_hidden = (self._positions + column).load_bits() < start + key
                    place.store(where(is_hidden, _MINUS_INFINITY, place.load()))
        return scores

    def add_over_keys(
        self, out: Pointer, rows: Strided, features: Value, weights: Pointer, count: Value
    ) -> None:
        """`out[feature, query] += rows[key, feature] * weights[key, query]`."""
        columns = Strided(rows.data, 1, rows.row_stride)
        tiles.matmul_tiles(out, columns, weights, features, count, self.vectors, accumulate=True)


def _attention(given: Operands, out: Heads, logsumexp: Heads, *, count: int, room: int) -> None:
    tile_count = ceil_div(given.queries * given.group, count * lanes())
    for batch, head, number in tasks(given.batch, given.key_heads, tile_count):
        # Causal tiles grow longer, so the longest go first.
        tile = _Tile(given, batch, head, tile_count - 1 - number, count, room)
        width, sums = tile.width, tile.buffer(room)
        peaks, totals = local(width), local(width)
        tiles.clear(sums, out.features * width)
        for column in tile.columns():
            (peaks + column).store(_MINUS_INFINITY)
            (totals + column).store(0.0)
        for start, keys_here, keys, values in tile.key_blocks():
            scores = tile.scores(start, keys_here, keys)
            with interleaved(2 - count % 2):
                for at in loop(0, width, lanes()):
                    decay = _softmax_step(scores + at, keys_here, width, peaks + at, totals + at)
                    for feature in loop(out.features):
                        place = sums + feature * width + at
                        place.store(place.load() * decay)
            tile.add_over_keys(sums, values, out.features, scores, keys_here)
        for at in loop(0, width, lanes()):
            # A query that may attend to nothing gives zeros, as in eager.
            total = (totals + at).load()
            total = where(total == 0.0, 1.0, total)
            (peaks + at).store(finite_peak((peaks + at).load()) + log(total))
            (totals + at).store(1.0 / total)
        tile.write(out, sums, totals)
        for lane in loop(tile.count):
            tile.row_of(logsumexp, lane)[0] = peaks[lane]


def _softmax_step(
    scores: Pointer, keys: Value, stride: int, peak: Pointer, total: Pointer
) -> Value:
    """Turn one vector's scores into weights. Returns the factor for the sums of earlier blocks."""
    highest = Variable(peak.load())
    for key in loop(keys):
        highest.set(maximum(highest, (scores + key * stride).load()))
    shift, added = finite_peak(highest), Variable(splat(0.0))
    for key in loop(keys):
        weight = short_exp((scores + key * stride).load() - shift)
        (scores + key * stride).store(weight)
        added.set(added + weight)
    decay = short_exp(peak.load() - shift)
    peak.store(highest)
    total.store(fma(total.load(), decay, added))
    return decay


def _attention_backward(
    given: Operands, saved: tuple[Heads, ...], grads: tuple[Heads, ...], *, count: int, room: int
) -> None:
    (grad, out, logsumexp), (grad_query, grad_key, grad_value) = saved, grads
    # One task sums all of a key head's gradient, so the order of the sum is fixed.
    for batch, head in tasks(given.batch, given.key_heads):
        for each in (grad_key, grad_value):
            for key in loop(given.keys):
                for column, tail in vectors(each.features):
                    (each.at(batch, head, key) + column).store(0.0, tail)
        for number in loop(ceil_div(given.queries * given.group, count * lanes())):
            tile = _Tile(given, batch, head, number, count, room)
            width, grad_by_feature = tile.width, tile.transposed(grad)
            queries, grad_rows = local(width * room), local(width * room)
            tiles.copy(
                queries,
                room,
                tile.reader(given.query, 0, given.scale),
                tile.count,
                given.query.features,
            )
            tiles.copy(grad_rows, room, tile.reader(grad), tile.count, grad.features)
            shifts, along_out, scales = local(width), local(width), local(width)
            for lane in loop(width):
                shifts[lane], scales[lane] = tile.row_of(logsumexp, lane)[0], given.scale
                along_out[lane] = _dot(
                    tile.row_of(grad, lane), tile.row_of(out, lane), out.features
                )
            sums, grad_scores = tile.buffer(room), tile.buffer(_KEY_BLOCK)
            tiles.clear(sums, given.query.features * width)
            for start, keys_here, keys, values in tile.key_blocks():
                weights = tile.scores(start, keys_here, keys)
                tiles.matmul_tiles(
                    grad_scores, values, grad_by_feature, keys_here, grad.features, count
                )
                for key in loop(keys_here):
                    for first in tile.columns():
                        at = key * width + first
                        weight = short_exp((weights + at).load() - (shifts + first).load())
                        (weights + at).store(weight)
                        centered = (grad_scores + at).load() - (along_out + first).load()
                        (grad_scores + at).store(weight * centered)
                tile.add_over_keys(sums, keys, given.query.features, grad_scores, keys_here)
                _add_over_queries(tile, grad_value, start, keys_here, weights, grad_rows)
                _add_over_queries(tile, grad_key, start, keys_here, grad_scores, queries)
            tile.write(grad_query, sums, scales)


def _dot(x: Pointer, y: Pointer, count: Value) -> Value:
    total = Variable(splat(0.0))
    for at, tail in vectors(count):
        total.set(fma((x + at).load(tail), (y + at).load(tail), total))
    return lane_sum(total)


def _add_over_queries(
    tile: _Tile, out: Heads, start: Value, keys: Value, weights: Pointer, rows: Pointer
) -> None:
    """`out[key, feature] += weights[key, query] * rows[query, feature]`."""
    width, sums = tile.width, tile.buffer(_KEY_BLOCK)
    by_key = Strided(weights, width, is_padded=True)
    for first in loop(0, out.features, width):
        tiles.matmul_tiles(
            sums, by_key, rows + first, keys, tile.count, tile.vectors, panel_stride=tile.room
        )
        for key in loop(keys):
            row = out.at(tile.batch, tile.head, start + key) + first
            for at, tail in vectors(minimum(out.features - first, width)):
                (row + at).store((row + at).load(tail) + (sums + key * width + at).load(), tail)


def _launch(body: Any, given: Operands, *rest: Any) -> list[Array]:
    queries = given.batch, given.key_heads * given.group, given.queries
    keys = given.batch if given.slots is None else len(given.key.data), given.key_heads, given.keys
    given.query.require(*queries, given.key.features)
    given.key.require(*keys, given.query.features)
    given.value.require(*keys, given.value.features)
    if given.mask is not None:
        given.mask.require(*queries, given.keys)
    require_equal(*((len(x), given.batch) for x in (given.slots, given.ends) if x is not None))
    count = tiles.panel_vectors(given.queries * given.group, isa.current())
    width, features = count * isa.current().lanes, max(given.query.features, given.value.features)
    room = ceil_div(ceil_div(features, 64) * 64, width) * width
    scores = given.batch * given.key_heads * max(given.group * given.queries, width) * given.keys
    constants: dict[str, Any] = {"count": count, "room": room}
    if body is few_queries.attend_few:
        require_equal((features, min(features, MAX_FEATURES)))
        constants = {"features": (given.key.features, given.value.features)}
    sizes = given.batch, given.queries, given.keys
    batch, rows, columns = (each.size for each in map(within, map(leading, given.true), sizes))
    given = given._replace(batch=batch, queries=rows, keys=columns, true=())
    return launch(body, given, *rest, work=2 * scores * features, **constants)


def attention(given: Operands, *, heads_inside: bool) -> tuple[Array, Array]:
    """The output as [batch, head, position, feature], and each query's logsumexp."""
    shape = given.batch, given.key_heads * given.group, given.queries
    out = Result((*shape, given.value.features), given.query.data.dtype)
    results = (Heads.of(x, heads_inside=heads_inside) for x in (out, Result((*shape, 1))))
    are_few = given.queries * given.group <= few_queries.MAX_QUERIES and not given.is_causal
    arrays = _launch(few_queries.attend_few if are_few else _attention, given, *results)
    arrays = [x.swapaxes(1, 2) if heads_inside else x for x in arrays]
    return arrays[0], arrays[1][..., 0]


def attention_backward(
    given: Operands, grad: Heads, out: Heads, logsumexp: Array, *, heads_inside: bool
) -> list[Array]:
    """The gradients of the query, the key and the value, in float32."""
    shapes = [
        (given.batch, given.key_heads * given.group, given.queries, given.query.features),
        *((given.batch, given.key_heads, given.keys, x.features) for x in (given.key, given.value)),
    ]
    # A key head's gradients are added to many times. Side by side, they stay in cache.
    orders = heads_inside, False, False
    grads = tuple(Heads.of(Result(x), heads_inside=y) for x, y in zip(shapes, orders, strict=True))
    saved = grad, out, Heads.of(logsumexp.astype(np.float32)[..., None], heads_inside=heads_inside)
    for each, features in zip(saved, (given.value.features, given.value.features, 1), strict=True):
        each.require(*shapes[0][:3], features)
    by_query, *rest = _launch(_attention_backward, given, saved, grads)
    return [by_query.swapaxes(1, 2) if heads_inside else by_query, *rest]
