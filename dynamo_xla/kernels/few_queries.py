"""Flash attention for a decoding step, whose few queries would leave most lanes empty.

Features lie along the lanes instead, and a block of keys serves all queries while it is in cache.
"""

import functools

from dynamo_xla.kernels.heads import MAX_FEATURES, Heads, Operands, finite_peak
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    exp,
    fma,
    iota,
    lane_max,
    lane_sum,
    lanes,
    local,
    log,
    loop,
    maximum,
    minimum,
    splat,
    tasks,
    unzip,
    where,
)

#: Of one key head, in all.
MAX_QUERIES = 4
_KEY_BLOCK, _ACCUMULATORS = 64, 8
_MINUS_INFINITY = float("-inf")


def _columns(features: int) -> list[tuple[int, Tail]]:
    starts = range(0, features, lanes())
    return [(at, iota() < features - at if at + lanes() > features else None) for at in starts]


def _dots(query: Pointer, keys: list[Pointer], features: int) -> Value:
    """Lane `i` is the dot product with key `i`."""
    sums = [splat(0.0)] * len(keys)
    for at, tail in _columns(features):
        own = (query + at).load()
        sums = [fma((key + at).load(tail), own, sum_) for key, sum_ in zip(keys, sums, strict=True)]
    while len(sums) > 1:
        sums = [even + odd for even, odd in map(unzip, sums[::2], sums[1::2])]
    return sums[0]


def _add_values(
    sums: Pointer,
    decay: Value,
    weights: Pointer,
    values: Pointer,
    stride: Value,
    count: Value,
    features: int,
) -> None:
    columns = _columns(features)
    for first in range(0, len(columns), _ACCUMULATORS):
        own = columns[first : first + _ACCUMULATORS]
        totals = [Variable((sums + at).load() * decay) for at, _ in own]
        for key in loop(count):
            weight = weights[key]
            for total, (at, tail) in zip(totals, own, strict=True):
                total.set(fma((values + key * stride + at).load(tail), weight, total))
        for total, (at, _) in zip(totals, own, strict=True):
            (sums + at).store(total)


def _row_of(given: Operands, batch: Value, head: Value, array: Heads, row: Value) -> Pointer:
    return array.at(batch, head * given.group + row % given.group, row // given.group)


def attend_few(given: Operands, out: Heads, logsumexp: Heads, *, features: tuple[int, int]) -> None:
    """`features` are those of a key and of a value."""
    queries, sums = (local(MAX_QUERIES * MAX_FEATURES) for _ in range(2))
    peaks, totals, scores = local(MAX_QUERIES), local(MAX_QUERIES), local(_KEY_BLOCK)
    rows, dtype = given.queries * given.group, given.query.data.dtype
    for batch, head in tasks(given.batch, given.key_heads):
        row_of = functools.partial(_row_of, given, batch, head)
        for row in loop(rows):
            peaks[row], totals[row] = _MINUS_INFINITY, 0.0
            for at, tail in _columns(features[0]):
                query = (row_of(given.query, row) + at).load(tail)
                (queries + row * MAX_FEATURES + at).store(query * given.scale)
            for at, _ in _columns(features[1]):
                (sums + row * MAX_FEATURES + at).store(0.0)
        slot = batch if given.slots is None else given.slots[batch]
        length = given.keys if given.ends is None else given.ends[batch]
        for start in loop(0, length, _KEY_BLOCK):
            count = minimum(length - start, _KEY_BLOCK)
            # A cache may hold bfloat16 as integers.
            corners = (x.at(slot, head, start) for x in (given.key, given.value))
            keys, values = (x if x.dtype == "float32" else x.view(dtype) for x in corners)
            for row in loop(rows):
                highest = Variable(splat(peaks[row]))
                for first in loop(0, count, lanes()):
                    numbers = (minimum(first + lane, count - 1) for lane in range(lanes()))
                    own = [keys + number * given.key.strides[2] for number in numbers]
                    score = _dots(queries + row * MAX_FEATURES, own, features[0])
                    exists = iota() < count - first
                    if given.mask is not None:
                        score += (row_of(given.mask, row) + start + first).load(exists)
                    (scores + first).store(score := where(exists, score, _MINUS_INFINITY))
                    highest.set(maximum(highest, score))
                peak, added = lane_max(highest), Variable(splat(0.0))
                for first in loop(0, count, lanes()):
                    (scores + first).store(
                        weight := exp((scores + first).load() - finite_peak(peak))
                    )
                    added.set(added + weight)
                decay = exp(peaks[row] - finite_peak(peak))
                peaks[row], totals[row] = peak, fma(totals[row], decay, lane_sum(added))
                own_sums, stride = sums + row * MAX_FEATURES, given.value.strides[2]
                _add_values(own_sums, decay, scores, values, stride, count, features[1])
        for row in loop(rows):
            # A query that may attend to nothing gives zeros, as in eager.
            total = where(totals[row] == 0.0, 1.0, totals[row])
            row_of(logsumexp, row)[0] = finite_peak(peaks[row]) + log(total)
            for at, tail in _columns(features[1]):
                (row_of(out, row) + at).store((sums + row * MAX_FEATURES + at).load() / total, tail)
