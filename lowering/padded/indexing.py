"""Reading and writing by index. Junk indices raise nothing and write nowhere."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.compat import symints
from dynamo_xla.errors import OutOfBounds
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import indexing, scatter
from dynamo_xla.lowering.ops.common import aten, checked_index
from dynamo_xla.lowering.padded import sizes
from dynamo_xla.lowering.padded.arrays import Padded, validity_of
from dynamo_xla.lowering.padded.treatment import (
    FREE,
    ORDERED,
    Labels,
    Lowering,
    Operand,
    Treatment,
    leaves,
    treats,
)
from dynamo_xla.lowering.promotion import cast

Indices = Sequence[Operand | None]


def _hold_to(
    op: Lowering, index: Operand, x: Operand, dim: int, error: Any, *, wraps: bool = False
) -> None:
    """The rule checks an index against the extent; this checks it against the true size."""
    if op[x].padded_dims([dim]):
        op[index] = checked_index(op[index].array, op[x].size(dim).true, error, wraps=wraps)


def _write(op: Lowering, is_true: Array | None) -> Array:
    trace = context.current()
    trace.true_indices = is_true
    try:
        return op.plain()
    finally:
        trace.true_indices = None


@treats(aten.embedding)
def embedding(result: Operand, weight: Operand, index: Operand, *_: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        _hold_to(op, index, weight, 0, IndexError)
        return op.plain()

    labels = result.labels()
    operands = {weight: [ORDERED, -1], index: labels[:-1]}
    return Treatment(operands, [labels], checked=[index], lower=lower)


@treats(aten.embedding_dense_backward)
def embedding_backward(
    result: Operand, grad: Operand, index: Operand, rows: Any, *_: Any
) -> Treatment:
    def lower(op: Lowering) -> Array:
        op[index] = op[index].masked(None, op.result_size(0).extent)  # the rule drops these
        return op.plain()

    labels = grad.labels()
    return Treatment({grad: labels, index: labels[:-1]}, [[ORDERED, -1]], shapes=rows, lower=lower)


def _subscripted(x: Operand, indices: Indices) -> tuple[dict[Any, Any], list[Any]]:
    """The labels of `x` and the indices, and those of `x[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(index.rank for index in given.values())
    shared = [("index", dim) for dim in range(rank)]
    labels = x.labels(given, ORDERED)
    rest = [label for label in labels if label != ORDERED]
    first = min(given) if max(given) - min(given) < len(given) else 0
    operands = {index: shared[rank - index.rank :] for index in given.values()}
    return {x: labels, **operands}, [*rest[:first], *shared, *rest[first:]]


def _hold_all_to(op: Lowering, indices: Indices, x: Operand) -> None:
    for dim, index in enumerate(indices):
        if index is not None:
            _hold_to(op, index, x, dim, IndexError, wraps=True)


@treats(aten.index.Tensor)
def index(result: Operand, x: Operand, indices: Indices) -> Treatment:
    def lower(op: Lowering) -> Array:
        _hold_all_to(op, indices, x)
        return op.plain()

    operands, labels = _subscripted(x, indices)
    return Treatment(operands, [labels], checked=indices, lower=lower)


@treats(aten._unsafe_index)
def unsafe_index(result: Operand, x: Operand, indices: Indices) -> Treatment:
    def lower(op: Lowering) -> Array:
        for dim in op[x].padded_dims(d for d, each in enumerate(indices) if each is not None):
            each: Any = indices[dim]
            at = op[each].array
            op[each] = jnp.where(at < 0, at + op[x].size(dim).true, at)
        return op.plain()

    operands, labels = _subscripted(x, indices)
    return Treatment(operands, [labels], lower=lower)


@treats(aten.index_put.default, aten._unsafe_index_put)
def index_put(result: Operand, x: Operand, indices: Indices, values: Operand, *_: Any) -> Treatment:
    given = leaves(indices, Operand)
    if indexing.has_mask(result.node):
        first = indices.index(given[0])
        return Treatment({x: x.labels(), given[0]: x.labels()[first:]}, [x.labels()])

    def lower(op: Lowering) -> Array:
        _hold_all_to(op, indices, x)
        masks = [mask for each in given if (mask := op[each].validity()) is not None]
        return _write(op, jnp.stack(jnp.broadcast_arrays(*masks)).all(0) if masks else None)

    operands, labels = _subscripted(x, indices)
    operands[values] = ([FREE] * values.rank + labels)[len(labels) :]
    return Treatment(operands, [operands[x]], checked=given, lower=lower)


@treats(aten.index_select.default)
def index_select(result: Operand, x: Operand, dim: int, index: Operand) -> Treatment:
    def lower(op: Lowering) -> Array:
        _hold_to(op, index, x, dim, OutOfBounds)
        return op.plain()

    operands: dict[Operand, Labels] = {x: x.labels([dim], ORDERED), index: ["index"]}
    return Treatment(operands, [x.labels([dim], "index")], checked=[index], lower=lower)


@treats(aten.index_add, aten.index_reduce, aten.index_copy, aten.index_fill)
def write_slices(
    result: Operand, x: Operand, dim: int, index: Operand, source: Any, *_: Any
) -> Treatment:
    def lower(op: Lowering) -> Array:
        wraps = "index_fill" in nodes.op_name(result.node)
        _hold_to(op, index, x, dim, OutOfBounds, wraps=wraps)
        return _write(op, op[index].validity())

    operands: dict[Operand, Labels] = {x: x.labels([dim], ORDERED), index: ["index"]}
    operands |= {each: x.labels([dim], "index") for each in leaves(source, Operand)}
    return Treatment(operands, [operands[x]], checked=[index], lower=lower)


def _sharing_equal_sizes(group: Sequence[Operand], dim: int) -> list[Any]:
    """An index may be smaller than its tensors. Then positions count from the start."""
    labels = []
    for each in range(group[0].rank):
        found = {symints.expr_or_int(x.example.shape[each]) for x in group if x.rank}
        labels.append(each if len(found) == 1 and each != dim % group[0].rank else ORDERED)
    return labels


@treats(aten.gather.default)
def gather(result: Operand, x: Operand, dim: int, index: Operand, *_: Any) -> Treatment:
    def lower(op: Lowering) -> Array:
        _hold_to(op, index, x, dim, RuntimeError)
        return op.plain()

    labels = _sharing_equal_sizes([x, index], dim) if x.rank == index.rank else [ORDERED]
    return Treatment({x: labels, index: labels}, [labels], checked=[index], lower=lower)


@treats(aten.scatter, aten.scatter_add, aten.scatter_reduce.two)
def scatter_(
    result: Operand, x: Operand, dim: int, index: Operand, source: Any, *_: Any
) -> Treatment | None:
    group = leaves([x, index, source], Operand)
    if len({each.rank for each in group}) > 1:
        return None

    def lower(op: Lowering) -> Array:
        _hold_to(op, index, x, dim, RuntimeError)
        return _write(op, op[index].validity(d for d, n in enumerate(labels) if n == ORDERED))

    labels = _sharing_equal_sizes(group, dim)
    return Treatment(dict.fromkeys(group, labels), [labels], checked=[index], lower=lower)


def _flat(x: Padded) -> Padded:
    return x.reshaped([sizes.product(factor for axis in x.axes for factor in axis)]).compact()


@treats(aten.take)
def take(result: Operand, x: Operand, index: Operand) -> Treatment:
    def lower(op: Lowering) -> Array:
        flat = _flat(op[x])
        at = checked_index(op[index].array, flat.size(0).true, IndexError, wraps=True)
        return indexing.take(flat.array, at, 0)

    operands: dict[Operand, Labels] = {x: [FREE] * x.rank, index: index.labels()}
    return Treatment(operands, [index.labels()], checked=[index], lower=lower)


def _true_mask(op: Lowering, mask: Operand, axes: Sequence[sizes.Axis]) -> Array:
    is_true = validity_of(axes, range(len(axes)))
    whole = jnp.broadcast_to(op[mask].array, [*map(sizes.extent_of, axes)])
    return whole if is_true is None else whole & is_true


@treats(aten.masked_scatter)
def masked_scatter(result: Operand, x: Operand, mask: Operand, source: Operand) -> Treatment:
    def lower(op: Lowering) -> Array:
        chosen, flat = _true_mask(op, mask, op.result_axes), _flat(op[source])
        context.check(chosen.sum() <= flat.size(0).true, RuntimeError, scatter.TOO_FEW_ELEMENTS)
        return op.plain(mask=chosen, source=flat.array)

    operands: dict[Operand, Labels] = {x: x.labels(), mask: mask.labels()}
    operands[source] = [FREE] * source.rank
    return Treatment(operands, [result.labels()], checked=(), lower=lower)


@treats(aten.masked_scatter_backward)
def masked_scatter_backward(result: Operand, grad: Operand, mask: Operand, shape: Any) -> Treatment:
    def lower(op: Lowering) -> Padded:
        wanted = [op.result_size(dim) for dim in range(result.rank)]
        flat = op.plain(mask=_true_mask(op, mask, op[grad].axes)).ravel()
        return Padded(flat, (sizes.merged([sizes.product(wanted)]),)).reshaped(wanted)

    operands = {grad: grad.labels(), mask: mask.labels()}
    return Treatment(operands, [[FREE] * result.rank], shapes=shape, lower=lower)


def _loss_labels(x: Operand) -> tuple[list[Any], list[Any]]:
    """Of the scores, and of the targets."""
    labels = x.labels([min(x.rank - 1, 1)], ORDERED)
    return labels, [label for label in labels if label != ORDERED]


@treats(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    result: Operand, x: Operand, target: Operand, weight: Any, reduction: int, ignored: Any
) -> Treatment:
    def lower(op: Lowering) -> Any:
        op[target] = cast(op[target].array, np.int64)
        op[target] = op[target].masked(None, op.true(ignored))
        if (classes := op[x].size(min(x.rank - 1, 1))).is_padded:
            counted = jnp.where(op[target].array == op.true(ignored), 0, op[target].array)
            checked_index(counted, classes.true, IndexError, "Target")
        return op.plain()

    scores, targets = _loss_labels(x)
    operands = {x: scores, target: targets, weight: [ORDERED]}
    return Treatment(operands, [targets], checked=(), values=ignored, lower=lower)


@treats(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    result: Operand, grad: Operand, x: Operand, target: Operand, weight: Any, *rest: Any
) -> Treatment:
    scores, targets = _loss_labels(x)
    operands = {grad: targets, x: scores, target: targets, weight: [ORDERED]}
    return Treatment(operands, [scores], values=rest[1])
