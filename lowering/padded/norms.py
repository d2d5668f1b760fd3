"""Layer, group and batch normalisation, with statistics over the true elements."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.common import across, along, aten, where_wanted
from dynamo_xla.lowering.padded.arrays import Padded
from dynamo_xla.lowering.padded.reductions import Average, averaging, moments, total
from dynamo_xla.lowering.padded.treatment import EXACT, Lowering, Operand, Treatment, treats
from dynamo_xla.lowering.promotion import cast, widen

Optional = Operand | None


def _wide(op: Lowering, x: Optional, absent: Any = None) -> Any:
    return absent if x is None else across(widen, [op[x].array])


def _by_channel(op: Lowering, vector: Optional, rank: int, absent: Any = None) -> Any:
    return absent if vector is None else along(_wide(op, vector), 1, rank)


def _normalise(
    x: Array, average: Average, weight: Any, bias: Any, eps: Any
) -> tuple[Array, Array, Array, Array]:
    """The result, the mean, the variance and the inverse of the standard deviation."""
    mean, variance = moments(x, average)
    inverse_std = lax.rsqrt(variance + cast(eps, x.dtype))
    dtype = context.result_dtype()
    y = across(
        lambda x, m, r, w, b: cast((x - m) * r * w + b, dtype), [x, mean, inverse_std, weight, bias]
    )
    return y, mean, variance, inverse_std


def _gradients(
    grad: Padded,
    x: Array,
    statistics: Sequence[Array],
    weight: Any,
    average: Average | None,
    summed: Sequence[int],
    wanted: Sequence[bool],
) -> list[Array | None]:
    """Without `average` the statistics are constants. The weights' gradients add up `summed`."""
    mean, inverse_std = statistics
    normalised = across(lambda x, m, r: (x - m) * r, [x, mean, inverse_std])
    wide = across(widen, [grad.array])
    along_input = across(jnp.multiply, [wide, normalised])

    def of_input() -> Array:
        offset, slope = (
            average(across(jnp.multiply, [each, weight])) if average else 0
            for each in (wide, along_input)
        )
        return across(
            lambda g, w, a, n, b, r: (g * w - a - n * b if average else g * w) * r,
            [wide, weight, offset, normalised, slope, inverse_std],
        )

    def of_weights(terms: Array) -> Array:
        kept = [size for dim, size in enumerate(x.shape) if dim not in summed]
        return total(grad.holding(terms), summed).reshape(kept)

    return where_wanted(wanted, of_input, lambda: of_weights(along_input), lambda: of_weights(wide))


@treats(aten.native_layer_norm)
def layer_norm(
    result: Operand, x: Operand, shape: Sequence[Any], weight: Optional, bias: Optional, eps: Any
) -> Treatment:
    inner = range(x.rank - len(shape), x.rank)

    def lower(op: Lowering) -> Any:
        if not op[x].padded_dims(inner):
            return op.plain()
        affine = _wide(op, weight, 1), _wide(op, bias, 0)
        y, mean, _, scale = _normalise(_wide(op, x), averaging(op[x], inner), *affine, op.true(eps))
        return y, mean, scale

    operands = {each: each.labels() for each in (x, weight, bias) if each}
    return Treatment(operands, [x.labels()], shapes=shape, lower=lower)


@treats(aten.native_layer_norm_backward)
def layer_norm_backward(
    result: Operand,
    grad: Operand,
    x: Operand,
    shape: Sequence[Any],
    mean: Operand,
    inverse_std: Operand,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> Treatment:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)

    def lower(op: Lowering) -> Any:
        statistics, average = [_wide(op, mean), _wide(op, inverse_std)], averaging(op[x], inner)
        scale = _wide(op, weight, 1)
        return _gradients(op[grad], _wide(op, x), statistics, scale, average, outer, wanted)

    operands = {each: each.labels() for each in (grad, x, mean, inverse_std, weight, bias) if each}
    return Treatment(operands, [x.labels(), x.labels()[len(outer) :]], shapes=shape, lower=lower)


def _in_groups(x: Padded, groups: int) -> Average:
    by_channel = averaging(x, range(2, x.array.ndim))

    def average(values: Array) -> Array:
        means = by_channel(values)
        return _spread(means.reshape(len(means), groups, -1).mean(-1), x.array)

    return average


def _spread(by_group: Array, x: Array) -> Array:
    by_channel = jnp.repeat(by_group, x.shape[1] // by_group.shape[1], 1)
    return jnp.expand_dims(by_channel, range(2, x.ndim))


@treats(aten.native_group_norm)
def group_norm(
    result: Operand, x: Operand, weight: Optional, bias: Optional, *rest: Any
) -> Treatment:
    rows, _, area, groups, eps = rest

    def lower(op: Lowering) -> Any:
        if not op[x].padded_dims(range(2, x.rank)):
            return op.plain()
        affine = _by_channel(op, weight, x.rank, 1), _by_channel(op, bias, x.rank, 0)
        count = op.true(groups)
        y, mean, _, scale = _normalise(
            _wide(op, x), _in_groups(op[x], count), *affine, op.true(eps)
        )
        return y, *(each.reshape(len(y), count, -1)[..., 0] for each in (mean, scale))

    labels = x.labels([1])
    return Treatment({x: labels}, [labels], shapes=[rows, area], lower=lower)


@treats(aten.native_group_norm_backward)
def group_norm_backward(
    result: Operand,
    grad: Operand,
    x: Operand,
    mean: Operand,
    inverse_std: Operand,
    weight: Optional,
    *rest: Any,
) -> Treatment:
    rows, _, area, groups, wanted = rest

    def lower(op: Lowering) -> Any:
        image, scale = _wide(op, x), _by_channel(op, weight, x.rank, 1)
        statistics = [_spread(_wide(op, each), image) for each in (mean, inverse_std)]
        average, summed = _in_groups(op[x], op.true(groups)), [0, *range(2, x.rank)]
        return _gradients(op[grad], image, statistics, scale, average, summed, wanted)

    labels = x.labels([1])
    operands = dict.fromkeys([grad, x, mean, inverse_std], labels)
    return Treatment(operands, [labels, [EXACT]], shapes=[rows, area], lower=lower)


def _by_channels(images: Sequence[Operand], vectors: Sequence[Optional], lower: Any) -> Treatment:
    labels = images[0].labels([1], "channel")
    operands: dict[Any, Any] = dict.fromkeys(images, labels) | dict.fromkeys(vectors, ("channel",))
    return Treatment(operands, [labels, ["channel"]], lower=lower)


@treats(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(result: Operand, x: Operand, *rest: Any) -> Treatment:
    return _by_channels([x], rest[:4], None)


@treats(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    result: Operand, x: Operand, weight: Optional, bias: Optional, *rest: Any
) -> Treatment:
    return batch_norm(result, x, weight, bias, None, None, *rest)


@treats(aten._native_batch_norm_legit_functional, aten.native_batch_norm)
def batch_norm(
    result: Operand,
    x: Operand,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Treatment:
    others = [0, *range(2, x.rank)]

    def lower(op: Lowering) -> Any:
        if not training or not op[x].padded_dims(others):
            return op.plain()
        affine = _by_channel(op, weight, x.rank, 1), _by_channel(op, bias, x.rank, 0)
        y, *statistics = _normalise(_wide(op, x), averaging(op[x], others), *affine, op.true(eps))
        mean, variance, inverse_std = (each.ravel() for each in statistics)
        if len(nodes.example(result.node)) == 3:
            return y, mean, inverse_std
        count, rate = (cast(each, mean.dtype) for each in (op[x].count(others), op.true(momentum)))
        news = (mean, running_mean), (variance * count / (count - 1), running_var)
        return (
            y,
            mean,
            inverse_std,
            *(rate * new + (1 - rate) * _wide(op, old) for new, old in news),
        )

    return _by_channels([x], [weight, bias, running_mean, running_var], lower)


@treats(aten.native_batch_norm_backward)
def batch_norm_backward(
    result: Operand, grad: Operand, x: Operand, weight: Optional, *rest: Any
) -> Treatment:
    *vectors, training, eps, wanted = rest
    others = [0, *range(2, x.rank)]

    def lower(op: Lowering) -> Any:
        mean, spread = (
            _by_channel(op, v, x.rank) for v in (vectors[2:] if training else vectors[:2])
        )
        statistics = [mean, spread if training else lax.rsqrt(spread + op.true(eps))]
        average = averaging(op[x], others) if training else None
        scale = _by_channel(op, weight, x.rank, 1)
        return _gradients(op[grad], _wide(op, x), statistics, scale, average, others, wanted)

    return _by_channels([grad, x], [weight, *vectors], lower)
