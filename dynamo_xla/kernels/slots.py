"""The server's KV cache: allocating it without touching it, and writing new positions into it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels.heads import Heads
from dynamo_xla.kernels.language import Pointer, Value, loop, tasks, vectors, when
from dynamo_xla.kernels.launch import Result, launch, require_equal


def _leave_unwritten(*results: Pointer) -> None:
    pass


def unwritten(types: Sequence[tuple[Sequence[int], Any]]) -> list[Array]:
    """Arrays of these shapes and dtypes that hold anything. JAX's `empty` would write zeros."""
    return launch(_leave_unwritten, *(Result(*each) for each in types), work=0)


def _write_to_slots(
    pairs: Sequence[tuple[Heads, Heads]],
    places: tuple[Pointer, Pointer, Pointer],
    sizes: tuple[Value, ...],
    *,
    bits: str,
) -> None:
    (slots, positions, ends), (rows, heads, tokens, slot_count, length) = places, sizes
    for (head,) in tasks(heads):
        for place in loop(rows * tokens):
            row, token = place // tokens, place % tokens
            slot, at = slots[row], positions[place]
            is_inside = (slot >= 0) & (slot < slot_count) & (at >= 0) & (at < length)
            with when(is_inside & (at < ends[row])):
                for cache, new in pairs:
                    out, source = cache.at(slot, head, at), new.at(row, head, token)
                    _copy(out.view(bits), source.view(bits), new.features)


def _copy(out: Pointer, source: Pointer, count: Value) -> None:
    for at, tail in vectors(count):
        (out + at).store((source + at).load_bits(tail), tail)


def write_to_slots(
    caches: Sequence[Array], news: Sequence[Heads], slots: Array, positions: Array, ends: Array
) -> list[Array]:
    """Write [row, head, token] to [slot, head, position] in place, for positions under `ends`."""
    (rows, tokens), (slot_count, heads, length, _) = positions.shape, caches[0].shape
    itemsize = caches[0].dtype.itemsize
    require_equal((slots.shape, (rows,)), (ends.shape, (rows,)))
    for cache, new in zip(caches, news, strict=True):
        new.require(rows, heads, tokens, cache.shape[3])
        require_equal((cache.shape[:3], (slot_count, heads, length)))
        require_equal((cache.dtype.itemsize, itemsize), (new.data.dtype.itemsize, itemsize))
    results = [Heads.of(Result(x.shape, x.dtype, overwrites=x)) for x in caches]
    return launch(
        _write_to_slots,
        [*zip(results, news, strict=True)],
        tuple(x.astype(np.int64) for x in (slots, positions, ends)),
        (rows, heads, tokens, slot_count, length),
        work=sum(new.data.size for new in news),
        bits={2: "int16", 4: "int32"}[itemsize],
    )
