"""NVIDIA GPUs: cuDNN's attention, float8 products, and torch's separate switches for TF32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.compat import cuda, precision
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops import attention, convolution, matmul, recurrent
from dynamo_xla.lowering.ops.attention import Attending
from dynamo_xla.lowering.target import Target

CUDA = Target("cuda", precision=precision.on_cuda)
#: Beside a bias this low, float32 loses the scores. cuDNN makes NaN of a far lower one.
_SWAMPING = -(2.0**30)
_PLAIN_MATMULS = {f"aten.{name}.default" for name in ("mm", "bmm", "addmm")}


def _suits_cudnn(given: Attending) -> bool:
    """Whether cuDNN can run this call. Its dropout cannot, as its seed is fixed at compile time."""
    trace, (_, _, queries, width) = context.current(), given.query.shape
    if (
        trace.exported
        or trace.partitioned
        or given.dropout
        or not precision.on_cuda().cudnn_attention
    ):
        return False
    keys, first = given.key.shape[2], given.first_query
    if given.bias is not None:
        # At these lengths cuDNN's backward pass can give NaN: pytorch/pytorch#196678.
        is_known_bad = given.is_differentiated and 64 in (queries % 128, keys % 128)
        fits = first is None and queries % 2 == keys % 2 == 0 and not is_known_bad
    else:
        fits = first is None or (isinstance(first, int) and first == 0 and queries == keys)
    has_shape = (
        width == given.value.shape[-1] <= cuda.widest_cudnn_head()
        and width % 8 == 0
        and queries > 1
    )
    return fits and has_shape and given.query.dtype in (jnp.bfloat16, np.float16)


@CUDA.replaces(attention.attend)
def attend(given: Attending) -> tuple[Array, Array]:
    if not _suits_cudnn(given):
        return context.portable_form(attention.attend)(given)
    query, bias, peak = given.query, given.bias, jnp.zeros((1, 1, 1, 1), np.float32)
    if bias is not None:
        # Each row's largest bias becomes 0. A query whose scores are all lost attends evenly.
        bias = lax.broadcast_to_rank(bias, 4).astype(np.float32)
        peak = lax.stop_gradient(bias.max(-1, keepdims=True))
        lowest = max(_SWAMPING, float(jnp.finfo(query.dtype).min))
        bias = jnp.where(peak == -np.inf, 0, jnp.maximum(bias - peak, lowest)).astype(query.dtype)
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], query.shape[2], given.key.shape[2]))
        query = jnp.where(peak <= _SWAMPING, 0, query)
    query, key, value = (x.swapaxes(1, 2) for x in (query, given.key, given.value))
    is_causal, is_blind = given.first_query is not None, peak == -np.inf  # such a query gives zeros
    out, logsumexp = cuda.cudnn_attention(query, key, value, bias, given.factor, is_causal)
    return jnp.where(is_blind, 0, out.swapaxes(1, 2)), jnp.where(
        is_blind[..., 0], 0, logsumexp + peak[..., 0]
    )


@CUDA.replaces(matmul.matmul)
def narrow_matmul(x: Array, y: Array) -> Array:
    """Write a 16-bit result as such. cuBLAS sums in float32 anyway, and XLA folds no cast."""
    is_final = nodes.op_name(node := context.current().node) in _PLAIN_MATMULS and not node.kwargs
    if not (is_final and x.dtype == y.dtype == context.result_dtype() and x.dtype.itemsize == 2):
        return context.portable_form(matmul.matmul)(x, y)
    batch = tuple(range(x.ndim - 2))
    return lax.dot_general(x, y, (((x.ndim - 1,), (len(batch),)), (batch, batch)))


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
