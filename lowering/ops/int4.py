"""Matmul with 4-bit grouped weights, as torchao's CPU layout calls it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.ops.matmul import matmul
from dynamo_xla.lowering.padding.rules import Operand, PaddingRule, padding_rule
from dynamo_xla.lowering.promotion import widen
from dynamo_xla.lowering.registry import lowers

#: torch packs the outputs in blocks, whose size follows the instructions that it uses.
_BLOCK_SIZES = {"AVX512": 64, "AVX2": 32}
_PLAIN_BLOCK_SIZE = 32


def vector_block_size() -> int | None:
    """The outputs in a block whose bytes pair its two halves. Other blocks pair neighbours."""
    return _BLOCK_SIZES.get(torch.backends.cpu.get_cpu_capability())


def _unpacked(packed: Array, depth: int) -> Array:
    """The nibbles, as [depth, output]."""
    size = vector_block_size() or _PLAIN_BLOCK_SIZE
    whole, parts = len(packed) // size * size, []
    for rows, width in ((packed[:whole], size), (packed[whole:], len(packed) - whole)):
        if len(rows):
            blocks = rows.reshape(-1, depth, width // 2)
            nibbles = jnp.stack(
                [blocks & 15, blocks >> 4], 2 if width == vector_block_size() else 3
            )
            parts.append(nibbles.swapaxes(0, 1).reshape(depth, -1))
    return jnp.concatenate(parts, 1)


@lowers(aten._weight_int4pack_mm_for_cpu)
def int4_weight_mm(x: Array, packed: Array, group_size: int, scales_and_zeros: Array) -> Array:
    values = _unpacked(packed, x.shape[1]).astype(np.float32) - 8
    scales, zeros = jnp.moveaxis(widen(scales_and_zeros), -1, 0)[:, :, None]
    weight = values.reshape(-1, group_size, len(packed)) * scales + zeros
    return matmul(widen(x), weight.reshape(values.shape))


@padding_rule(aten._weight_int4pack_mm_for_cpu)
def int4_weight_mm_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({x: ["row"]}, [["row"]])
