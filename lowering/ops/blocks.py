"""Linear layers and embeddings whose weights are GGUF's quantised blocks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from dynamo_xla import block_formats
from dynamo_xla.block_formats import FORMATS, TILE
from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.matmul import einsum
from dynamo_xla.lowering.padding.rules import Operand, PaddingRule, padding_rule
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

#: In eager, so many words of a weight are dequantised at a time.
_PIECE_WORDS = 1 << 16


@torch.library.custom_op("dynamo_xla::block_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, name: str, outputs: int) -> Tensor:
    """`linear` with a packed weight of the format `name`. It rounds `x` to 8 bits first."""
    form = FORMATS[name]
    with np.errstate(invalid="ignore"):
        rounded = torch.tensor(block_formats.rounded_activations(x.detach().float().numpy(), form))
    pieces = weight.split(-(-_PIECE_WORDS // weight[0].numel()))
    parts = [rounded @ torch.tensor(block_formats.dequantized(w.numpy(), form)).T for w in pieces]
    y = torch.cat(parts, -1)[..., :outputs]
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


@_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, name: str, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


@torch.library.custom_op("dynamo_xla::block_embedding", mutates_args=())
def _embedding(indices: Tensor, weight: Tensor, name: str, count: int) -> Tensor:
    """The float32 rows of a packed weight that has `count` of them."""
    if ((indices < 0) | (indices >= count)).any():
        raise IndexError("index out of range in self")
    rows = block_formats.rows_at(weight.numpy(), indices.numpy().ravel(), FORMATS[name])
    return torch.tensor(rows).view(*indices.shape, -1)


@_embedding.register_fake
def _(indices: Tensor, weight: Tensor, name: str, count: int) -> Tensor:
    width = weight.shape[1] * FORMATS[name].size
    return indices.new_empty(*indices.shape, width, dtype=torch.float32)


block_linear = torch.ops.dynamo_xla.block_linear.default
block_embedding = torch.ops.dynamo_xla.block_embedding.default


@lowers(block_linear)
def linear(x: Array, weight: Array, bias: Array | None, name: str, outputs: int) -> Array:
    rounded = block_formats.rounded_activations(x.astype(np.float32), FORMATS[name])
    # Tied to `x`, or XLA would dequantise all the weights of a model before it starts.
    rounded, weight = jax.lax.optimization_barrier((rounded, weight))
    y = einsum("...i,oi->...o", rounded, block_formats.dequantized(weight, FORMATS[name]))
    return y[..., :outputs] if bias is None else y[..., :outputs] + widen(bias)


@padding_rule(block_linear)
def linear_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({x: x.labels()[:-1]}, [x.labels()[:-1]])


@lowers(block_embedding)
def embedding(indices: Array, weight: Array, name: str, count: int) -> Array:
    context.check(
        (indices >= 0) & (indices < count), IndexError, "index {} is out of range", indices
    )
    flat = jnp.clip(indices.ravel(), 0, len(weight) * TILE - 1)
    return block_formats.rows_at(weight, flat, FORMATS[name]).reshape(context.result_shape())


@padding_rule(block_embedding)
def embedding_padding(result: Operand, indices: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({indices: indices.labels()}, [indices.labels()])
