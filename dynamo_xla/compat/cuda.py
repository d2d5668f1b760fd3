"""Private names for CUDA: torch's memory and streams, and JAX's cuDNN attention."""

import contextlib
import functools
from collections.abc import Sequence

import jax
import torch
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as _cudnn


def unowned(
    address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A dense tensor over memory that it does not keep alive."""
    size = torch.Size(shape).numel() * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]


def keep_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


_OLDEST_CARD = 8.0


@functools.cache
def has_cudnn_attention() -> bool:
    """Whether cuDNN's attention can be used. With no GPU here, assume that the target has it."""
    if _cudnn.cuda_versions is None:
        return False
    with contextlib.suppress(RuntimeError):
        return all(float(d.compute_capability) >= _OLDEST_CARD for d in jax.devices("cuda"))
    return True


def cudnn_attention(
    query: Array, key: Array, value: Array, bias: Array | None, scale: float, is_causal: bool
) -> tuple[Array, Array]:
    """cuDNN's attention in [batch, position, head, feature], and its logsumexp.

    JAX's public form would round the logsumexp to 16 bits.
    """
    mask = _cudnn.MaskType.CAUSAL if is_causal else _cudnn.MaskType.NO_MASK
    options = {"scale": scale, "mask_type": mask, "return_residual": True}
    return _cudnn.dot_product_attention(query, key, value, bias, **options)  # type: ignore[arg-type]
