"""Order statistics along the last axis, without a sort. Of equals, the first ranks first."""

import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    Variable,
    any_lane,
    iota,
    lane_sum,
    lanes,
    local,
    loop,
    minimum,
    vectors,
    when,
    where,
    while_,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.rows import Rows

#: The best so far are kept in order by insertion, which suits a short list.
MAX_K = 128
#: `SMALLEST` has NaN last, as `topk` does. The others have it first.
LARGEST, SMALLEST, ARGMIN = "largest", "smallest", "argmin"
_MAGNITUDE, _INFINITY, _LOWEST = 0x7FFFFFFF, 0x7F800000, -(2**31)


def _key(x: Value, order: str = LARGEST) -> Value:
    """An int32 that is greater for a better value, and never the lowest. Both zeros are alike."""
    magnitude = x.bits() & _MAGNITUDE
    is_flipped = x.bits() < 0 if order == LARGEST else x.bits() >= 0
    nan = -_MAGNITUDE if order == SMALLEST else _MAGNITUDE
    return where(magnitude > _INFINITY, nan, where(is_flipped, -magnitude, magnitude))


def _top_k(x: Pointer, k: Value, rows: Rows, indices: Pointer, *, order: str) -> None:
    kept, candidates = local(MAX_K + 1, "int32") + 1, local(lanes(), "int32")
    kept[-1] = _MAGNITUDE  # ends every search
    for row in rows.in_parallel():
        for place in loop(k):
            kept[place] = _LOWEST
        bar = Variable(iota() * 0 + _LOWEST)
        for at, tail in vectors(rows.length):
            keys = _key((x + row * rows.length + at).load(tail), order)
            with when(any_lane(keys > bar)):
                candidates.store(keys)
                for lane in loop(minimum(rows.length - at, lanes())):
                    _insert(kept, indices + row * k, k, candidates[lane], at + lane)
                bar.set(kept[k - 1])


def _insert(kept: Pointer, indices: Pointer, k: Value, key: Value, index: Value) -> None:
    with when(key > kept[k - 1]):
        place = Variable(k - 1)
        with while_(lambda: key > kept[place - 1]):
            kept[place], indices[place] = kept[place - 1], indices[place - 1]
            place.set(place - 1)
        kept[place], indices[place] = key, index


def _count_below(keys: Pointer, length: Value, bound: Value) -> Value:
    counts = Variable(iota() * 0)
    for at, tail in vectors(length):
        is_below = (keys + at).load_bits(tail) < bound
        counts.set(where(is_below if tail is None else is_below & tail, counts + 1, counts))
    return lane_sum(counts)


def _find(keys: Pointer, length: Value, wanted: Value, earlier: Value) -> Value:
    """The place of `wanted`, after so many earlier ones."""
    left, at = Variable(earlier), Variable(-1)
    with while_(lambda: (left >= 0) & (at + 1 < length)):
        at.set(at + 1)
        left.set(left - where(keys[at] == wanted, 1, 0))
    return at


def _select(x: Pointer, ranks: Pointer, rows: Rows, indices: Pointer, scratch: Pointer) -> None:
    for row in rows.in_parallel():
        keys, rank = scratch + row * rows.length, ranks[row]
        for at, tail in vectors(rows.length):
            (keys + at).store(_key((x + row * rows.length + at).load(tail)), tail)
        # Bisect for the greatest key that has at most `rank` others below it.
        wanted = Variable(_LOWEST)
        for turn in loop(32):
            trial = wanted + (Variable(2**31) >> turn)
            wanted.set(where(rank >= _count_below(keys, rows.length, trial), trial, wanted))
        earlier = rank - _count_below(keys, rows.length, wanted)
        indices[row] = _find(keys, rows.length, wanted, earlier)


def top_k(x: Array, k: int, order: str) -> Array:
    """The indices of each row's best `k`, from the best on."""
    rows = Rows.of(x, x.shape[-1])
    require_equal((k, np.clip(k, 1, min(MAX_K, rows.length))))
    result = Result((*x.shape[:-1], k), np.int64)
    return launch(_top_k, x, k, rows, result, work=rows.work, order=order)[0]


def select(x: Array, ranks: Array) -> Array:
    """The index of the element that a stable sort would put at each row's rank."""
    rows = Rows.of(x, x.shape[-1])
    require_equal((ranks.size, rows.total))
    results = Result(x.shape[:-1], np.int64), Result(x.shape, np.int32)
    return launch(_select, x, ranks.ravel(), rows, *results, work=4 * rows.work)[0]
