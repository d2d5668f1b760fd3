"""The element types that torch and XLA share."""

import ml_dtypes
import numpy as np
import torch

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_NOT_IN_NUMPY = "bfloat16", "float8_e4m3fn", "float8_e5m2"
FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
TO_NUMPY: dict[torch.dtype, np.dtype] = {
    **{getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()},
    **{getattr(torch, name): np.dtype(getattr(ml_dtypes, name)) for name in _NOT_IN_NUMPY},
}
TO_TORCH: dict[np.dtype, torch.dtype] = {numpy: dtype for dtype, numpy in TO_NUMPY.items()}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_copy(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values. Unlike `Tensor.numpy`, takes bfloat16 and leaves the tensor resizable."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if name_of(copy.dtype) in _NOT_IN_NUMPY:
        bits = torch.int16 if copy.itemsize == 2 else torch.int8
        return copy.view(bits).numpy().view(TO_NUMPY[copy.dtype])
    return copy.resolve_conj().resolve_neg().numpy()


def tensor_copy(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name in _NOT_IN_NUMPY:
        return torch.tensor(array.view(f"i{array.itemsize}")).view(TO_TORCH[array.dtype])
    return torch.tensor(array)
