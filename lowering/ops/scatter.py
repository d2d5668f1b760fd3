"""Writing and accumulating by index."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.errors import OutOfBounds
from dynamo_xla.lowering import context, nodes, support
from dynamo_xla.lowering.ops.arithmetic import scaled
from dynamo_xla.lowering.ops.common import (
    accepts_0d,
    aten,
    checked_index,
    unless_valid,
)
from dynamo_xla.lowering.ops.indexing import (
    IN_BOUNDS,
    Indices,
    addressed,
    check_true_size,
    check_true_sizes,
    flattened,
    gather_labels,
    has_mask,
    positions_along,
    subscript,
    subscript_labels,
)
from dynamo_xla.lowering.ops.slicing import written_values
from dynamo_xla.lowering.padding.arrays import Padded, validity_of
from dynamo_xla.lowering.padding.rules import (
    FREE,
    ORDERED,
    Labels,
    Operand,
    PaddedOp,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    Axis,
    extent_of,
    merged,
    size_product,
)
from dynamo_xla.lowering.promotion import cast, highest, is_exact, lowest, widen
from dynamo_xla.lowering.registry import lowers

_METHODS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "max",
    "amin": "min",
}
TOO_FEW_ELEMENTS = "source has fewer elements than the mask"
_BOOL_METHODS = {"add": "max", "multiply": "min"}


@context.building_block
def in_place(written: Array) -> Array:
    """The result of a write that is meant to reuse the memory of an updated input."""
    return written


def _only_where(at: Any, *conditions: Array | None) -> tuple[Any, dict[str, Any]]:
    """A subscript that writes nothing where a condition fails, and the options that it needs."""
    given = [condition for condition in conditions if condition is not None]
    for ok in given:
        rank = max(i.ndim for i in at if not isinstance(i, slice))
        ok = ok.reshape(ok.shape[:rank])  # `positions_along` may have dropped the last dimensions
        at = tuple(i if isinstance(i, slice) else jnp.where(ok, i, -1) for i in at)
    return at, {"mode": "drop" if given else IN_BOUNDS, "wrap_negative_indices": False}


def _assign(x: Array, at: Any, values: Any) -> Array:
    ok = context.write_condition()
    at, options = _only_where(at, ok, context.current().true_indices)
    written = x.at[at].set(cast(written_values(values, x), x.dtype), **options)
    if ok is not None:
        written = in_place(written)
        context.note(written, context.CONDITIONAL)
    return written


@context.building_block
def added_rows(x: Array, index: Array, rows: Array) -> Array:
    """`x[index] += rows`, as the op's result. A negative index adds nothing."""
    return x.at[index].add(rows, mode="drop", wrap_negative_indices=False)


def _names_rows(at: Any) -> bool:
    return isinstance(at, tuple) and len(at) == 1 and isinstance(at[0], Array)


def _write(x: Array, at: Any, values: Any, reduce: str | None, include_self: bool = True) -> Array:
    if reduce is None:
        return _assign(x, at, values)
    method = _METHODS[reduce]
    at, options = _only_where(at, context.current().true_indices)
    x, values = widen(x), widen(cast(written_values(values, x), x.dtype))
    if x.dtype == np.bool_:
        method = _BOOL_METHODS.get(method, method)
    if not include_self:
        identities = {"add": lambda _: 0, "multiply": lambda _: 1, "max": lowest, "min": highest}
        x = x.at[at].set(identities[method](x.dtype), **options)  # type: ignore[operator]
    if reduce == "add" and method == "add" and _names_rows(at):
        return added_rows(x, at[0], values)
    combined = getattr(x.at[at], method)(values, **options)
    if reduce != "mean":
        return combined
    counts = jnp.full(x.shape, int(include_self)).at[at].add(1, **options)
    counts = jnp.maximum(counts, 1).astype(x.dtype)
    return combined // counts if is_exact(x.dtype) else combined / counts


def _refuses_mask(node: Node) -> str | None:
    one_index = len(nodes.tensors_in(nodes.argument(node, "indices"))) == 1
    one_value = all(isinstance(s, int) and s == 1 for s in nodes.argument(node, "values").shape)
    return support.SHAPE_FROM_DATA if has_mask(node) and not (one_index and one_value) else None


@lowers(aten.index_put.default, aten._unsafe_index_put, refuses=_refuses_mask)
def index_put(x: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    if has_mask(context.current().node):
        ((dim, mask),) = [(d, index) for d, index in enumerate(indices) if index is not None]
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - dim - mask.ndim))
        value = cast(values.reshape(()), x.dtype)
        return jnp.where(mask, x + value if accumulate else value, x)
    return _write(x, subscript(x, indices), values, "add" if accumulate else None)


def _write_true_indices(op: PaddedOp, is_true: Array | None) -> Array:
    trace = context.current()
    trace.true_indices = is_true
    try:
        return op.plain()
    finally:
        trace.true_indices = None


@padding_rule(aten.index_put.default, aten._unsafe_index_put)
def index_put_padding(
    result: Operand, x: Operand, indices: Sequence[Operand | None], values: Operand, *_: Any
) -> PaddingRule:
    given = leaves(indices, Operand)
    if has_mask(result.node):
        first = indices.index(given[0])
        return PaddingRule({x: x.labels(), given[0]: x.labels()[first:]}, [x.labels()])

    def lower(op: PaddedOp) -> Array:
        check_true_sizes(op, indices, x)
        masks = [mask for each in given if (mask := op[each].validity()) is not None]
        return _write_true_indices(
            op, jnp.stack(jnp.broadcast_arrays(*masks)).all(0) if masks else None
        )

    operands, labels = subscript_labels(x, indices)
    operands[values] = ([FREE] * values.rank + labels)[len(labels) :]
    return PaddingRule(operands, [operands[x]], checked=given, lower=lower)


@lowers(aten.scatter, runtime=("value",))
@accepts_0d
def scatter(
    x: Array,
    dim: int,
    index: Array,
    source: Any,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Array:
    if index.size == 0:
        return x
    index, source = index if index.ndim else index[None], cast(source, x.dtype)
    if source.ndim:
        source = source[tuple(slice(size) for size in index.shape)]
    at = positions_along(x, dim, index)
    if context.write_condition() is not None:  # such a write must keep its target's shape
        return _write(x, at, source, reduce, include_self)
    return _write(*addressed(x, at), source, reduce, include_self).reshape(x.shape)


lowers(aten.scatter_reduce.two)(scatter)


@lowers(aten.scatter_add)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, "add")


@padding_rule(aten.scatter, aten.scatter_add, aten.scatter_reduce.two)
def scatter_padding(
    result: Operand, x: Operand, dim: int, index: Operand, source: Any, *_: Any
) -> PaddingRule | None:
    group = leaves([x, index, source], Operand)
    if len({each.rank for each in group}) > 1:
        return None

    def lower(op: PaddedOp) -> Array:
        check_true_size(op, index, x, dim, RuntimeError)
        return _write_true_indices(
            op, op[index].validity(d for d, n in enumerate(labels) if n == ORDERED)
        )

    labels = gather_labels(group, dim)
    return PaddingRule(dict.fromkeys(group, labels), [labels], checked=[index], lower=lower)


def _slices(x: Array, dim: int, index: Array, *, wraps: bool = False) -> tuple[Any, ...]:
    at = checked_index(index.ravel(), x.shape[dim], OutOfBounds, wraps=wraps)
    return (slice(None),) * (dim % x.ndim) + (at,)


def _fits_the_slices(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> bool:
    sizes, given = ([*map(symints.size_hint, each.shape or (1,))] for each in (x, source))
    sizes[dim] = symints.size_hint(index.numel())
    return sizes == given and index.dim() <= 1


_refuses_other_shapes = unless_valid(_fits_the_slices, "self", "dim", "index", "source")


@lowers(aten.index_add, runtime=("alpha",), refuses=_refuses_other_shapes)
@accepts_0d
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Any = 1) -> Array:
    return _write(x, _slices(x, dim, index), scaled(source, alpha), "add")


@lowers(aten.index_reduce, refuses=_refuses_other_shapes)
@accepts_0d
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    return _write(x, _slices(x, dim, index), source, reduce, include_self)


@lowers(aten.index_copy)
@accepts_0d
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _assign(x, _slices(x, dim, index), source)


@lowers(aten.index_fill, runtime=("value",))
@accepts_0d
def index_fill(x: Array, dim: int, index: Array, value: Any) -> Array:
    return _assign(x, _slices(x, dim, index, wraps=True), value)


@padding_rule(aten.index_add, aten.index_reduce, aten.index_copy, aten.index_fill)
def index_write_padding(
    result: Operand, x: Operand, dim: int, index: Operand, source: Any, *_: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        wraps = "index_fill" in nodes.op_name(result.node)
        check_true_size(op, index, x, dim, OutOfBounds, wraps=wraps)
        return _write_true_indices(op, op[index].validity())

    operands: dict[Operand, Labels] = {x: x.labels([dim], ORDERED), index: ["index"]}
    operands |= {each: x.labels([dim], "index") for each in leaves(source, Operand)}
    return PaddingRule(operands, [operands[x]], checked=[index], lower=lower)


@lowers(aten.put)
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    at = checked_index(index.ravel(), x.size, IndexError, wraps=True)
    return _write(x.ravel(), at, source.ravel(), "add" if accumulate else None).reshape(x.shape)


@lowers(aten.masked_scatter, refuses=unless_valid(lambda mask: mask.dtype == torch.bool, "mask"))
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    taken = jnp.cumsum(mask.ravel())
    context.check(taken[-1] <= source.size, RuntimeError, TOO_FEW_ELEMENTS)
    if source.size == 0:
        return x
    return jnp.where(mask, jnp.take(source.ravel(), taken - 1, mode="clip").reshape(x.shape), x)


def _true_mask(op: PaddedOp, mask: Operand, axes: Sequence[Axis]) -> Array:
    is_true = validity_of(axes, range(len(axes)))
    whole = jnp.broadcast_to(op[mask].array, [*map(extent_of, axes)])
    return whole if is_true is None else whole & is_true


@padding_rule(aten.masked_scatter)
def masked_scatter_padding(
    result: Operand, x: Operand, mask: Operand, source: Operand
) -> PaddingRule:
    def lower(op: PaddedOp) -> Array:
        chosen, flat = _true_mask(op, mask, op.result_axes), flattened(op[source])
        context.check(chosen.sum() <= flat.size(0).true, RuntimeError, TOO_FEW_ELEMENTS)
        return op.plain(mask=chosen, source=flat.array)

    operands: dict[Operand, Labels] = {x: x.labels(), mask: mask.labels()}
    operands[source] = [FREE] * source.rank
    return PaddingRule(operands, [result.labels()], checked=(), lower=lower)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Array, mask: Array, sizes: Any) -> Array:
    mask = jnp.broadcast_to(mask, grad.shape).ravel()
    flat = jnp.zeros(sizes, grad.dtype).ravel()
    at = jnp.where(mask, jnp.cumsum(mask) - 1, flat.size)
    return flat.at[at].set(grad.ravel(), mode="drop").reshape(sizes)


@padding_rule(aten.masked_scatter_backward)
def masked_scatter_backward_padding(
    result: Operand, grad: Operand, mask: Operand, shape: Any
) -> PaddingRule:
    def lower(op: PaddedOp) -> Padded:
        wanted = [op.result_size(dim) for dim in range(result.rank)]
        flat = op.plain(mask=_true_mask(op, mask, op[grad].axes)).ravel()
        return Padded(flat, (merged([size_product(wanted)]),)).reshaped(wanted)

    operands = {grad: grad.labels(), mask: mask.labels()}
    return PaddingRule(operands, [[FREE] * result.rank], shapes=shape, lower=lower)
