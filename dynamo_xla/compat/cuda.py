"""What the CUDA launcher needs of torch beyond its public names."""

from collections.abc import Sequence

import torch


def unowned(
    address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A dense tensor over memory that it does not keep alive."""
    size = torch.Size(shape).numel() * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]


def keep_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
