"""Writing an update back to memory that another process may have written meanwhile.

XLA works on a copy of such a tensor. Storing that copy would erase all that others did during the
execution, as in Hogwild training. So only the change is applied, as eager's `add_` would.
"""

import torch
from torch import Tensor

from dynamo_xla.compat import modes

#: Elements merged at a time, so that each is read and written within microseconds.
_CHUNK = 1 << 14


def is_merged(tensor: Tensor) -> bool:
    """Whether it is in shared memory, or in memory from outside torch, such as a NumPy memmap."""
    storage = tensor.untyped_storage()
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_plain and (storage.is_shared() or not storage.resizable())


def merge(target: Tensor, old: Tensor, new: Tensor) -> None:
    """Apply the change from `old` to `new` to `target`. With no other writer it becomes `new`."""
    with modes.plain_torch():
        if not target.is_contiguous():
            return _merge(target, old, new)
        for parts in zip(*(x.view(-1).split(_CHUNK) for x in (target, old, new)), strict=True):
            _merge(*parts)


def _merge(target: Tensor, old: Tensor, new: Tensor) -> None:
    if _equal_bits(old, new).all():
        return
    is_untouched = _equal_bits(target, old)
    if is_untouched.all():
        target.copy_(new)
    elif target.dtype == torch.bool:
        target.copy_(torch.where(old == new, target, new))
    else:
        combined = torch.where(_equal_bits(old, new), target, target + (new - old))
        target.copy_(torch.where(is_untouched, new, combined))


def _equal_bits(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.contiguous()[..., None].view(torch.uint8) for x in (a, b))
    return (a == b).all(-1)
