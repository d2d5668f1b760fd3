"""The element types that torch and XLA share."""

import ml_dtypes
import numpy as np
import torch

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
TO_NUMPY: dict[torch.dtype, np.dtype] = {
    **{getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()},
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
}
TO_TORCH: dict[np.dtype, torch.dtype] = {numpy: dtype for dtype, numpy in TO_NUMPY.items()}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_copy(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values. Unlike `Tensor.numpy`, takes bfloat16 and leaves the tensor resizable."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if copy.dtype == torch.bfloat16:
        return copy.view(torch.int16).numpy().view(TO_NUMPY[torch.bfloat16])
    return copy.resolve_conj().resolve_neg().numpy()


def tensor_copy(array: np.ndarray) -> torch.Tensor:
    if array.dtype == TO_NUMPY[torch.bfloat16]:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)
