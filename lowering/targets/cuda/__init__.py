"""NVIDIA GPUs: cuDNN's attention, float8 products, and torch's separate switches for TF32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.compat import cuda, precision
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import attention, convolution, matmul, recurrent
from dynamo_xla.lowering.ops.attention import Attending
from dynamo_xla.lowering.target import Target

CUDA = Target("cuda", precision=precision.on_cuda)
_WIDEST_HEAD = 128


def _suits_cudnn(given: Attending) -> bool:
    """Whether cuDNN can run this call. Its dropout cannot, as its seed is fixed at compile time."""
    trace, (_, _, queries, width) = context.current(), given.query.shape
    if trace.exported or trace.partitioned or given.dropout or not cuda.has_cudnn_attention():
        return False
    keys, first = given.key.shape[2], given.first_query
    if given.bias is not None:
        fits = first is None and queries % 2 == keys % 2 == 0
    else:
        fits = first is None or (isinstance(first, int) and first == 0 and queries == keys)
    has_shape = width == given.value.shape[-1] <= _WIDEST_HEAD and width % 8 == 0 and queries > 1
    return fits and has_shape and given.query.dtype in (jnp.bfloat16, np.float16)


@CUDA.replaces(attention.attend)
def attend(given: Attending) -> tuple[Array, Array]:
    if not _suits_cudnn(given):
        return context.portable_form(attention.attend)(given)
    bias, is_blind = given.bias, None
    if bias is not None:
        bias = lax.broadcast_to_rank(bias, 4).astype(given.query.dtype)
        is_blind = jnp.all(bias == -np.inf, -1, keepdims=True)  # such a query gives zeros
        shape = *bias.shape[:2], given.query.shape[2], given.key.shape[2]
        bias = jnp.broadcast_to(jnp.where(is_blind, 0, bias), shape)
    query, key, value = (x.swapaxes(1, 2) for x in (given.query, given.key, given.value))
    is_causal = given.first_query is not None
    out, logsumexp = cuda.cudnn_attention(query, key, value, bias, given.factor, is_causal)
    out = out.swapaxes(1, 2)
    return out if is_blind is None else jnp.where(is_blind, 0, out), logsumexp


@CUDA.replaces(matmul.float8_matmul)
def float8_matmul(x: Array, y: Array, scale_x: Array, scale_y: Array) -> Array:
    """Multiply float8 operands on the tensor cores, without widening them."""
    product = lax.dot(x, y, precision=lax.Precision.DEFAULT, preferred_element_type=np.float32)
    return product * scale_x * scale_y


def _with_own_switch(kind: str, portable: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(portable)
    def rule(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision(getattr(precision.on_cuda(), kind)):
            return portable(*args, **kwargs)

    return rule


for _block in (convolution.convolve, convolution.weight_gradient):
    CUDA.replaces(_block)(_with_own_switch("convolutions", context.portable_form(_block)))
CUDA.replaces(recurrent.matmul)(
    _with_own_switch("recurrences", context.portable_form(recurrent.matmul))
)
