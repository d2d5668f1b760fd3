"""How a strided torch tensor maps to the dense, row-major array that XLA takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


def memory_order(strides: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Dimensions from outermost to innermost."""
    return tuple(sorted(range(len(strides)), key=lambda d: (-strides[d], shape[d] == 1, d)))


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@dataclass(frozen=True)
class Layout:
    """A tensor as XLA sees it: an array of `stored_shape`, to be permuted and broadcast."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    expanded: tuple[int, ...] = ()
    dense: bool = True  # if not, the elements have to be gathered by a copy first
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        return cls(dtype, tuple(shape), tuple(range(len(shape))))

    @classmethod
    def strided(cls, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        shape = tuple(shape)
        if 0 in shape:
            return cls.contiguous(dtype, shape)
        expanded = tuple(d for d, size in enumerate(shape) if size > 1 and strides[d] == 0)
        stored = [1 if d in expanded else size for d, size in enumerate(shape)]
        # Dimensions of one element stay in place, so that their strides cause no transpose.
        moving = iter(d for d in memory_order(strides, shape) if stored[d] > 1)
        order = tuple(next(moving) if size > 1 else d for d, size in enumerate(stored))
        packed = dense_strides(stored, order)
        dense = all(size == 1 or strides[d] == packed[d] for d, size in enumerate(stored))
        return cls(dtype, shape, order, expanded, dense)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        plain = cls.strided(tensor.dtype, tensor.shape, tensor.stride())
        lazy_bits = tensor.is_conj(), tensor.is_neg()
        if not any(lazy_bits):
            return plain
        return cls(plain.dtype, plain.shape, plain.order, plain.expanded, plain.dense, *lazy_bits)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(1 if d in self.expanded else self.shape[d] for d in self.order)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The strides of a dense tensor with this layout."""
        stored = [1 if d in self.expanded else size for d, size in enumerate(self.shape)]
        packed = dense_strides(stored, self.order)
        return tuple(0 if d in self.expanded else stride for d, stride in enumerate(packed))

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def stored_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The elements of `tensor` in the shape and order in which XLA holds them."""
        for dim in self.expanded:
            tensor = tensor.narrow(dim, 0, 1)
        return tensor.permute(self.order)


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the one past its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
