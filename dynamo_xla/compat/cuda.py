"""Private names for CUDA: torch's memory and streams, and JAX's cuDNN attention."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import torch
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as _cudnn

from dynamo_xla.compat import patching


def unowned(
    address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A dense tensor over memory that it does not keep alive."""
    size = torch.Size(shape).numel() * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]


def keep_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


#: From each compute capability on, the widest head that cuDNN's attention takes.
_WIDEST_HEADS = {9.0: 256, 8.0: 128, 0.0: 0}


@functools.cache
def widest_cudnn_head() -> int:
    """0 if cuDNN's attention cannot be used. With no GPU here, assume that the target has it."""
    if _cudnn.cuda_versions is None:
        return 0
    oldest = 8.0
    with contextlib.suppress(RuntimeError):
        oldest = min(float(device.compute_capability) for device in jax.devices("cuda"))
    return next(width for least, width in _WIDEST_HEADS.items() if oldest >= least)


def cudnn_attention(
    query: Array, key: Array, value: Array, bias: Array | None, scale: float, is_causal: bool
) -> tuple[Array, Array]:
    """cuDNN's attention in [batch, position, head, feature], and its logsumexp.

    JAX's public form would round the logsumexp to 16 bits.
    """
    mask = _cudnn.MaskType.CAUSAL if is_causal else _cudnn.MaskType.NO_MASK
    options = {"scale": scale, "mask_type": mask, "return_residual": True}
    inner = _cudnn._dot_product_attention

    def with_constant_bias(*args: Any) -> Any:
        """JAX would have cuDNN compute the bias's gradient too, which XLA cannot drop."""
        named = inspect.signature(inner).bind(*args).arguments
        return inner(*(named | {"variadic_args": (bias is not None, False)}).values())

    with patching.replaced(_cudnn, "_dot_product_attention", with_constant_bias):
        return _cudnn.dot_product_attention(query, key, value, bias, **options)  # type: ignore[arg-type]
