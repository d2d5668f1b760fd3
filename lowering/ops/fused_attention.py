"""The flash, efficient and cuDNN attention ops, which graphs of CUDA tensors hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.fx import Node

from dynamo_xla.compat import operators
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.lowering import context, nodes, symbolic
from dynamo_xla.lowering.ops.attention import Attending, attend, gradients, mask_padded_keys
from dynamo_xla.lowering.ops.common import (
    EXPANDED_FROM,
    aten,
)
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    ORDERED,
    Operand,
    PaddedOp,
    PaddingRule,
    leaves,
    padding_rule,
)
from dynamo_xla.lowering.registry import lowers

Optional = Array | None


def _refuses_debug_mask(node: Node) -> str | None:
    is_wanted = nodes.argument(node, "return_debug_mask", False)
    return "it returns its kernel's own record of dropout" if is_wanted else None


def _unexpanded(bias: Optional) -> Optional:
    """Undo torch's expansion of an attention mask over all heads."""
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
    """The causal offset of flash attention, whose last query sees the last key."""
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


#: Dropout goes by coordinates, which must be the same forward and backward.
_LABELS = ORDERED, EXACT, ORDERED


_OPS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


def _agree(query: Operand, key: Operand, value: Operand, bias: Operand | None) -> bool:
    """Whether sizes that must be equal have one symbol. Tracing these ops does not tie them."""
    batch, _, queries, _ = query.example.shape
    keys = key.example.shape[2]
    pairs = [(key.example.shape[0], batch), (value.example.shape[0], batch)]
    pairs += [(value.example.shape[2], keys)]
    if bias is not None:
        found = [1, 1, 1, *bias.example.shape][-4:]
        pairs += [(found[0], batch), (found[2], queries), (found[3], keys)]
    return all(str(size) in ("1", str(wanted)) for size, wanted in pairs)


@padding_rule(*(getattr(aten, name + part).default for name in _OPS for part in ("", "_backward")))
def fused_padding(result: Operand, *arguments: Any) -> PaddingRule | None:
    named = dict(zip(operators.argument_names(result.node.target), arguments, strict=True))  # type: ignore[arg-type]
    query, key, value, bias = map(named.get, ("query", "key", "value", "attn_bias"))
    is_backward, is_causal = arguments[0] is not query, named["is_causal"]
    of_bias = bias is not None and named.get("grad_input_mask", [False])[-1]
    assert query and key and value
    if not _agree(query, key, value, bias):
        return None

    def lower(op: PaddedOp) -> Any:
        assert query and key and value
        first = 0 if is_causal else None
        if is_causal and "flash" in str(result.node.target):
            lengths = op[key].size(2), op[query].size(2)
            first = 0 if lengths[0] == lengths[1] else lengths[0].true - lengths[1].true
        mask = op[bias].masked([-2] * is_backward, 0) if bias else None
        mask = mask_padded_keys(op, query, [key, value], is_causal, mask)
        options = named["scale"], first, named["dropout_p"]
        if not is_backward:
            arrays = op[query].array, op[key].array, op[value].array
            return forward(*arrays, mask, *options)
        grad, queries = (op[x].masked([2], 0) for x in (arguments[0], query))
        seed = op[named["philox_seed"]].array.ravel()[0]
        given = Attending(queries, op[key].array, op[value].array, mask, *options, seed)
        if of_bias and bias and mask is not None:
            given = dataclasses.replace(given, bias=jnp.broadcast_to(mask, op[bias].array.shape))
        found = gradients(given, grad, of_bias)
        return [*found, None] if "grad_input_mask" in named and not of_bias else found

    operands: dict[Any, Any] = dict.fromkeys(leaves(arguments, Operand), _LABELS)
    scores = [*_LABELS, ORDERED]
    operands[bias] = scores[4 - bias.rank :] if bias else ()
    lengths = [named.get("max_q"), named.get("max_k")]
    return PaddingRule(operands, [_LABELS] * 3 + [scores], shapes=lengths, lower=lower)
