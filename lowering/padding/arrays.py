"""A padded array, and the ways to mask, replace or move its padding."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import common
from dynamo_xla.lowering.ops.common import across, along
from dynamo_xla.lowering.padding import sizes
from dynamo_xla.lowering.padding.sizes import Axis, Size
from dynamo_xla.lowering.promotion import cast

_PERMUTED_FROM = "permuted from"
Dims = Iterable[int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """An array and the arrangement of its padding.

    Methods that take `dims` skip those that are not padded. None means all.
    """

    array: Array
    axes: tuple[Axis, ...]

    def holding(self, array: Array) -> "Padded":
        return Padded(array, self.axes)

    def size(self, dim: int) -> Size:
        return sizes.size_product(self.axes[dim])

    def padded_dims(self, dims: Dims = None) -> list[int]:
        rank = len(self.axes)
        dims = range(rank) if dims is None or not rank else sorted(d % rank for d in dims)
        return [dim for dim in dims if sizes.is_padded(self.axes[dim])]

    def count(self, dims: Iterable[int]) -> Any:
        return math.prod(self.size(dim).true for dim in dims)

    def validity(self, dims: Dims = None) -> Array | None:
        return validity_of(self.axes, self.padded_dims(dims))

    def masked(self, dims: Dims, identity: Any) -> Array:
        """The array with `identity` in place of its padding.

        `identity` may be a function of the dtype.
        """
        dims, x = self.padded_dims(dims), self.array
        if not dims:
            return x
        identity = identity(x.dtype) if callable(identity) else identity
        if (origin := context.noted(x, _PERMUTED_FROM)) is not None:  # its readers share one copy
            source, order = origin
            return common.permuted(source.masked([order[d] for d in dims], identity), order)
        key = self._masking(dims, identity)
        if isinstance(identity, Array) or (result := context.noted(x, key)) is None:
            result = across(jnp.where, [self.validity(dims), x, cast(identity, x.dtype)])
            context.note(x, key, result)
        return result

    def _masking(self, dims: Iterable[int], identity: Any) -> Hashable:
        return "masked", *((dim, self.axes[dim]) for dim in dims), repr(identity)

    def zeroed(self) -> Array:
        """The array with zeros for all its padding, noted so that masking it again is free."""
        result = self.masked(None, 0)
        context.note(result, self._masking(self.padded_dims(), 0), result)
        return result

    def edged(self, dims: Dims = None) -> Array:
        """The array with its last true elements repeated as padding, which then passes checks."""
        dims, x = self.padded_dims(dims), self.array
        source = context.noted(x, common.EXPANDED_FROM)
        is_expanded = source is not None and all(source.shape[dim] > 1 for dim in dims)
        result = source if is_expanded else x
        for dim in dims:
            result = taken(result, dim, sizes.nearest_true_slots(self.axes[dim]))
        if not is_expanded:
            return result
        expanded = jnp.broadcast_to(result, x.shape)
        context.note(expanded, common.EXPANDED_FROM, result)
        return expanded

    def arranged(self, dim: int, axis: Axis) -> "Padded":
        x, key = self.array, ("arranged", dim, self.axes[dim], axis)
        if not sizes.are_alike(self.axes[dim], axis):
            if (origin := context.noted(x, _PERMUTED_FROM)) is not None:
                source, order = origin
                return source.arranged(order[dim], axis).permuted(order)
            if context.noted(x, key) is None:
                context.note(x, key, taken(x, dim, sizes.slots_in(self.axes[dim], axis)))
            x = context.noted(x, key)
        return Padded(x, (*self.axes[:dim], axis, *self.axes[dim + 1 :]))

    def compact(self, dims: Dims = None) -> "Padded":
        """Move the true elements of these dimensions to the front."""
        result = self
        for dim in self.padded_dims(dims):
            if len(self.axes[dim]) > 1:
                result = result.arranged(dim, (self.size(dim),))
        return result

    def permuted(self, order: Sequence[int]) -> "Padded":
        array = common.permuted(self.array, order)
        source, earlier = context.noted(self.array, _PERMUTED_FROM) or (self, range(len(order)))
        whole_order = [earlier[dim] for dim in order]
        if whole_order != sorted(whole_order) and array is not source.array:
            context.note(array, _PERMUTED_FROM, (source, whole_order))
        return Padded(array, tuple(self.axes[dim] for dim in order))

    def reshaped(self, shape: Sequence[Size]) -> "Padded":
        """Reshape the true elements.

        None moves if the new sizes are made of whole factors, as most are.
        """
        extents, leading = [size.extent for size in shape], [*shape]
        if 0 in extents:
            return Padded(self.array.reshape(extents), compact_axes(shape))
        source = sizes.merged(factor for axis in self.axes for factor in axis)
        axes: list[Axis] = []
        while leading and (split := _split_off(source, leading[-1])) is not None:
            source, axes = split[0], [split[1], *axes]
            leading.pop()
        x, target = self.array, sizes.merged(leading)
        same = sizes.common_start(source, target)
        if not sizes.are_alike(source[same:], target[same:]):
            x = x.reshape(sizes.extent_of(source[:same]), sizes.extent_of(source[same:]), -1)
            x = taken(x, 1, sizes.slots_in(source[same:], target[same:]))
        return Padded(common.reshaped(x, extents), (*compact_axes(leading), *axes))


def _split_off(source: Axis, size: Size) -> tuple[Axis, Axis] | None:
    """The factors that are left, and the last ones, whose product is `size`."""
    inner: Axis = ()
    while size.extent != 1:
        if source and (rest := size.divided_by(source[-1])) is not None:
            source, inner, size = source[:-1], (source[-1], *inner), rest
        elif source and not size.is_padded and (rest := source[-1].divided_by(size)) is not None:
            # `rest` may be symbolic and yet 1 in the whole bucket, as n // 2 is for 2 and 3.
            return sizes.merged([*source[:-1], rest]), (size, *inner)
        else:
            return None
    return source, inner


def compact_axes(shape: Iterable[Size]) -> tuple[Axis, ...]:
    return tuple(sizes.merged([size]) for size in shape)


def validity_of(axes: Sequence[Axis], dims: Iterable[int]) -> Array | None:
    """The mask of true elements, shaped to broadcast. None if those dimensions are not padded."""
    padded = [dim for dim in dims if sizes.is_padded(axes[dim])]
    each = [along(sizes.validity(axes[dim]), dim, len(axes)) for dim in padded]
    return functools.reduce(operator.and_, each) if each else None


def taken(x: Array, dim: int, slots: Array) -> Array:
    """Gather along a dimension. A position out of range gives an arbitrary element."""
    slots = slots.astype(np.int32) if x.shape[dim] < 2**31 else slots
    return jnp.take(x, slots, dim, mode="clip")
