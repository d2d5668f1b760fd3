"""The fused ops behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` in evaluation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.registry import decomposes

_KEY_PADDING_MASK = 1


@decomposes(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING_MASK and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return out, out.new_empty(0)
    return out, weights.mean(1) if average_weights else weights


@decomposes(aten._transformer_encoder_layer_fwd)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, width, heads, *weights, mask, False, True, mask_type)[
            0
        ]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = (F.gelu if use_gelu else F.relu)(F.linear(y, up_weight, up_bias))
        return F.linear(hidden, down_weight, down_bias)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
