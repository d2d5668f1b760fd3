"""Softmax and log-softmax over the last axis, and their gradients. Cross-entropy is the latter."""

from typing import Any

import numpy as np
from jax import Array

from dynamo_xla.kernels.extents import Extent
from dynamo_xla.kernels.language import (
    Pointer,
    Tail,
    Value,
    Variable,
    exp,
    lane_max,
    local,
    log,
    maximum,
    splat,
    vectors,
    where,
)
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.rows import Rows

#: `SAFE` gives zeros for a row of minus infinity.
PLAIN, SAFE, LOG = "plain", "safe", "log"
_MINUS_INFINITY = float("-inf")
_STACK_ROW = 1 << 14


def _softmax(x: Pointer, y: Pointer, rows: Rows, *, kind: str, on_stack: bool) -> None:
    for row in rows.in_parallel():
        out = y + row * rows.length
        kept = local(_STACK_ROW) if on_stack else out if y.dtype == "float32" else None
        _softmax_row(x + row * rows.length, out, None if kind == LOG else kept, rows, kind)


def _softmax_row(x: Pointer, y: Pointer, kept: Pointer | None, rows: Rows, kind: str) -> None:
    """`kept` holds the exponentials until their sum is known, or else they are computed twice."""
    highest = Variable(splat(_MINUS_INFINITY))
    for at, tail in vectors(rows.length):
        value = (x + at).load(tail)
        highest.set(
            maximum(highest, value if tail is None else where(tail, value, _MINUS_INFINITY))
        )
    peak = lane_max(highest)
    peak = where(peak == _MINUS_INFINITY, 0.0, peak) if kind == SAFE else peak

    def weights(at: Value, tail: Tail) -> list[Value]:
        weight = exp((x + at).load(tail) - peak)
        if kept:
            (kept + at).store(weight, tail)
        return [weight]

    (total,) = rows.sums(weights, chains=1)
    total = where(total == 0.0, 1.0, total) if kind == SAFE else total
    last = log(total) if kind == LOG else 1.0 / total
    for at, tail in vectors(rows.length):
        if kind == LOG:
            value = (x + at).load(tail) - peak - last
        else:
            value = ((kept + at).load(tail) if kept else weights(at, tail)[0]) * last
        (y + at).store(value, tail)


def _softmax_backward(grad: Pointer, y: Pointer, out: Pointer, rows: Rows, *, kind: str) -> None:
    for row in rows.in_parallel():
        _gradient_row(*(each + row * rows.length for each in (grad, y, out)), rows=rows, kind=kind)


def _gradient_row(grad: Pointer, y: Pointer, out: Pointer, *, rows: Rows, kind: str) -> None:
    def terms(at: Value, tail: Tail) -> list[Value]:
        own = (grad + at).load(tail)
        return [own if kind == LOG else own * (y + at).load(tail)]

    (total,) = rows.sums(terms)
    for at, tail in vectors(rows.length):
        own, result = (grad + at).load(tail), (y + at).load(tail)
        (out + at).store(own - exp(result) * total if kind == LOG else result * (own - total), tail)


def softmax(x: Array, kind: str, dtype: Any, true: Extent | None = None) -> Array:
    rows = Rows.of(x, x.shape[-1], true)
    result, on_stack = Result(x.shape, dtype), dtype != np.float32 and rows.length <= _STACK_ROW
    return launch(_softmax, x, result, rows, work=rows.work, kind=kind, on_stack=on_stack)[0]


def softmax_backward(
    grad: Array, y: Array, kind: str, dtype: Any, true: Extent | None = None
) -> Array:
    require_equal((grad.shape, y.shape))
    rows = Rows.of(y, y.shape[-1], true)
    return launch(
        _softmax_backward, grad, y, Result(y.shape, dtype), rows, work=rows.work, kind=kind
    )[0]
