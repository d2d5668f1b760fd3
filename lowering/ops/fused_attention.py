"""The flash, efficient and cuDNN attention ops, which graphs of CUDA tensors hold."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.lowering import context, nodes, symbolic
from dynamo_xla.lowering.ops.attention import Attending, attend, gradients
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.views import EXPANDED_FROM
from dynamo_xla.lowering.registry import lowers

Optional = Array | None


def _refuses_debug_mask(node: Node) -> str | None:
    is_wanted = nodes.argument(node, "return_debug_mask", False)
    return "it returns its kernel's own record of dropout" if is_wanted else None


def _unexpanded(bias: Optional) -> Optional:
    """torch expands a mask over all heads before it calls these ops."""
    source = context.noted(bias, EXPANDED_FROM)
    return bias if source is None else source


def forward(
    query: Array, key: Array, value: Array, bias: Optional, scale: Any, first: Any, dropout: float
) -> list[Any]:
    """All of the current op's results. The one for the generator's state holds dropout's seed."""
    seed = context.next_seed() if dropout else jnp.uint64(0)
    out, logsumexp = attend(
        Attending(query, key, value, _unexpanded(bias), scale, first, dropout, seed)
    )
    wanted = context.result_shape(1)
    beyond = [(0, 0), (0, 0), (0, max(wanted[2] - logsumexp.shape[2], 0))]
    logsumexp = jnp.pad(logsumexp, beyond)[:, :, : wanted[2]].reshape(wanted)

    def bookkeeping(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return symbolic.size_value(example, context.current().sizes)
        dtype = TO_NUMPY[example.dtype]
        return jnp.full(example.shape, seed.astype(dtype) if dtype.kind in "iu" else 0, dtype)

    return [out, logsumexp, *map(bookkeeping, nodes.example(context.current().node)[2:])]


def backward(
    grad: Array, operands: Sequence[Any], scale: Any, first: Any, dropout: float, seed: Array
) -> Sequence[Array]:
    query, key, value, bias = operands
    seed = seed.ravel()[0].astype(np.uint64)
    given = Attending(query, key, value, _unexpanded(bias), scale, first, dropout, seed)
    return gradients(given, grad)


def _from_the_end(query: Array, key: Array, is_causal: bool) -> Any:
    """Flash attention alone lets the last query see the last key."""
    return key.shape[2] - query.shape[2] if is_causal else None


@lowers(aten._scaled_dot_product_flash_attention.default, refuses=_refuses_debug_mask)
def flash(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> list[Any]:
    return forward(query, key, value, None, scale, _from_the_end(query, key, is_causal), dropout_p)


@lowers(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    query_ends: Optional,
    key_ends: Optional,
    longest_query: int,
    longest_key: int,
    dropout_p: float,
    is_causal: bool,
    seed: Array,
    offset: Array,
    *,
    scale: float | None = None,
) -> Sequence[Array]:
    first = _from_the_end(query, key, is_causal)
    return backward(grad, (query, key, value, None), scale, first, dropout_p, seed)


@lowers(aten._scaled_dot_product_efficient_attention.default)
@lowers(aten._scaled_dot_product_cudnn_attention.default, refuses=_refuses_debug_mask)
def with_bias(
    query: Array,
    key: Array,
    value: Array,
    bias: Optional,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> list[Any]:
    return forward(query, key, value, bias, scale, 0 if is_causal else None, dropout_p)


@lowers(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Optional,
    out: Array,
    logsumexp: Array,
    seed: Array,
    offset: Array,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Sequence[Optional]:
    first = 0 if is_causal else None
    if bias is None or not wanted[3]:
        return *backward(grad, (query, key, value, bias), scale, first, dropout_p, seed), None
    given = Attending(query, key, value, bias, scale, first, dropout_p, seed)
    return gradients(given, grad, of_bias=True)


@lowers(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    seed: Array,
    offset: Array,
    bias: Optional,
    query_ends: Optional,
    key_ends: Optional,
    longest_query: int,
    longest_key: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> Sequence[Array]:
    first = 0 if is_causal else None
    return backward(grad, (query, key, value, bias), scale, first, dropout_p, seed)
