"""Layer norm and its gradients."""

from typing import Any

from jax import Array

from dynamo_xla.kernels import moments
from dynamo_xla.kernels.extents import Extent
from dynamo_xla.kernels.language import Pointer, Tail, Value, sqrt, tasks, vectors
from dynamo_xla.kernels.launch import Result, launch, require_equal
from dynamo_xla.kernels.rows import Rows

_MAX_PARTIAL_SUMS = 32


def _layer_norm(
    x: Pointer,
    weight: Any,
    bias: Any,
    eps: Value,
    rows: Rows,
    y: Pointer,
    means: Pointer,
    scales: Pointer,
) -> None:
    for row in rows.in_parallel():
        start = row * rows.length
        mean, variance = moments.of_row(x + start, rows)
        means[row], scales[row] = mean, (scale := 1.0 / sqrt(variance + eps))
        for at, tail in vectors(rows.length):
            value = ((x + start + at).load(tail) - mean) * scale
            value = value if weight is None else value * (weight + at).load(tail)
            value = value if bias is None else value + (bias + at).load(tail)
            (y + start + at).store(value, tail)


def _layer_norm_backward(
    grad: Pointer,
    x: Pointer,
    means: Pointer,
    scales: Pointer,
    weight: Any,
    rows: Rows,
    out: Pointer,
    sums: Pointer,
) -> None:
    length = rows.length
    for (task,) in tasks(rows.task_count):
        for_weight = sums + task * 2 * length
        for_bias = for_weight + length
        for at, tail in vectors(2 * length):
            (for_weight + at).store(0.0, tail)
        for row in rows.of_task(task):
            start = row * length
            _row_gradient(
                grad + start,
                x + start,
                means[row],
                scales[row],
                weight,
                rows,
                out + start,
                for_weight,
                for_bias,
            )


def _row_gradient(
    grad: Pointer,
    x: Pointer,
    mean: Value,
    scale: Value,
    weight: Any,
    rows: Rows,
    out: Pointer,
    for_weight: Pointer,
    for_bias: Pointer,
) -> None:
    def read(at: Value, tail: Tail) -> tuple[Value, Value, Value]:
        own = (grad + at).load(tail)
        scaled = own if weight is None else own * (weight + at).load(tail)
        return own, scaled, ((x + at).load(tail) - mean) * scale

    def terms(at: Value, tail: Tail) -> list[Value]:
        _, scaled, normalised = read(at, tail)
        return [scaled, scaled * normalised]

    offset, slope = (total / rows.length.to_float() for total in rows.sums(terms, 2))
    for at, tail in vectors(rows.length):
        own, scaled, normalised = read(at, tail)
        (out + at).store((scaled - offset - normalised * slope) * scale, tail)
        (for_weight + at).store((for_weight + at).load(tail) + own * normalised, tail)
        (for_bias + at).store((for_bias + at).load(tail) + own, tail)


def layer_norm(
    x: Array,
    length: int,
    weight: Array | None,
    bias: Array | None,
    eps: Any,
    true: Extent | None = None,
) -> list[Array]:
    """Normalise each `length` elements. Also gives each row's mean and inverse deviation."""
    rows = Rows.of(x, length, true)
    require_equal(*((each.size, length) for each in (weight, bias) if each is not None))
    results = Result(x.shape, x.dtype), Result([rows.total]), Result([rows.total])
    return launch(_layer_norm, x, weight, bias, eps, rows, *results, work=rows.work)


def layer_norm_backward(
    grad: Array,
    x: Array,
    length: int,
    mean: Array,
    inverse_std: Array,
    weight: Array | None,
    true: Extent | None = None,
) -> list[Array]:
    """The gradients of `x`, of the weight and of the bias. The last two are flat."""
    rows = Rows.of(x, length, true, _MAX_PARTIAL_SUMS)
    require_equal(
        (grad.shape, x.shape),
        (mean.size, rows.total),
        (inverse_std.size, rows.total),
        (length if weight is None else weight.size, length),
    )
    results = Result(x.shape, x.dtype), Result((rows.task_count, 2, length))
    out, sums = launch(
        _layer_norm_backward, grad, x, mean, inverse_std, weight, rows, *results, work=rows.work
    )
    return [out, *sums.sum(0)]
