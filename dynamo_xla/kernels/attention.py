"""Flash attention, forward and backward, with masks, causal bands, grouped heads and a KV cache."""

from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels import few_queries, isa, tiles
from dynamo_xla.kernels.attention_tiles import KEY_BLOCK, MINUS_INFINITY, PairedTile, Tile
from dynamo_xla.kernels.extents import leading, within
from dynamo_xla.kernels.heads import MAX_FEATURES, Heads, Operands, finite_peak
from dynamo_xla.kernels.language import (
    Pointer,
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
from dynamo_xla.kernels.matmul import can_pair
from dynamo_xla.kernels.tiles import Strided


def _attention(
    given: Operands, out: Heads, logsumexp: Heads, *, count: int, room: int, paired: bool
) -> None:
    tile_count = ceil_div(given.queries * given.group, count * lanes())
    for batch, head, number in tasks(given.batch, given.key_heads, tile_count):
        # Causal tiles grow longer, so the longest go first.
        tile = (PairedTile if paired else Tile)(
            given, batch, head, tile_count - 1 - number, count, room
        )
        width, sums = tile.width, tile.buffer(room)
        peaks, totals = local(width), local(width)
        tiles.clear(sums, out.features * width)
        for column in tile.columns():
            (peaks + column).store(MINUS_INFINITY)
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
            tile = Tile(given, batch, head, number, count, room)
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
            sums, grad_scores = tile.buffer(room), tile.buffer(KEY_BLOCK)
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
    tile: Tile, out: Heads, start: Value, keys: Value, weights: Pointer, rows: Pointer
) -> None:
    """`out[key, feature] += weights[key, query] * rows[query, feature]`."""
    width, sums = tile.width, tile.buffer(KEY_BLOCK)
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
    if body is _attention:
        is_narrow = all(x.data.dtype.itemsize == 2 for x in (given.key, given.value))
        constants["paired"] = is_narrow and can_pair(given.query.features, given.query.data)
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
