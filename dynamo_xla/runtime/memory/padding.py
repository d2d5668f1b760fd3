"""Copying a tensor into a larger one, and its true elements back out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynamo_xla import metrics
from dynamo_xla.layout import Layout
from dynamo_xla.runtime.memory import writeback
from dynamo_xla.runtime.memory.aliases import ANY_MEMORY

#: Makes the memory around a padded input.
blank = torch.Tensor.zero_


def enlarged(tensor: Tensor, layout: Layout) -> Tensor:
    """A tensor with that layout, which starts with `tensor` in every dimension."""
    larger = _allocated(tensor, layout.shape, layout.strides)
    blank(layout.stored_view(larger) if layout.expanded else larger)
    copy_corner(larger, tensor, tensor.shape)
    return larger


def corner(padded: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    result = _allocated(padded, shape, strides)
    copy_corner(result, padded, shape)
    return result


def _allocated(like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)


def copy_corner(target: Tensor, source: Tensor, shape: Sequence[int]) -> None:
    writeback.fetch(source)
    if 0 in target.stride():
        shape = [
            n if stride else min(n, 1) for n, stride in zip(shape, target.stride(), strict=True)
        ]
    size = math.prod(shape) * target.itemsize
    metrics.total.bytes_copied += size
    is_plain = not (source.is_conj() or source.is_neg() or target.is_conj() or target.is_neg())
    if size and is_plain and source.is_cpu and source.data_ptr():
        # torch's threads would go on spinning while XLA's want the cores.
        np.copyto(_host_view(target, shape), _host_view(source, shape))
    else:
        region = tuple(map(slice, shape))
        target.data[region].copy_(source.detach()[region])


def _host_view(tensor: Tensor, shape: Sequence[int]) -> np.ndarray:
    memory: Any = ANY_MEMORY.from_address(tensor.data_ptr())
    size = tensor.itemsize
    return np.ndarray(shape, _BY_SIZE[size], memory, 0, [size * step for step in tensor.stride()])


_BY_SIZE = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
