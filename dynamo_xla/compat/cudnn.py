"""cuDNN's fused attention. JAX's public form would round the log of the total weight to 16 bits."""

import contextlib
import functools

import jax
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as _cudnn

_OLDEST_CARD = 8.0


@functools.cache
def is_available() -> bool:
    """With no GPU in the machine, the program is being compiled for one elsewhere."""
    if _cudnn.cuda_versions is None:
        return False
    with contextlib.suppress(RuntimeError):
        return all(float(d.compute_capability) >= _OLDEST_CARD for d in jax.devices("cuda"))
    return True


def attention(
    query: Array, key: Array, value: Array, bias: Array | None, scale: float, is_causal: bool
) -> tuple[Array, Array]:
    """From and to [batch, position, head, feature]; the logarithm is [batch, head, position]."""
    mask = _cudnn.MaskType.CAUSAL if is_causal else _cudnn.MaskType.NO_MASK
    options = {"scale": scale, "mask_type": mask, "return_residual": True}
    return _cudnn.dot_product_attention(query, key, value, bias, **options)  # type: ignore[arg-type]
