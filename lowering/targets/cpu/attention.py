"""Long causal attention in bands of queries, each with only the keys that it can see."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import attention
from dynamo_xla.lowering.ops.attention import Attending, within_reach
from dynamo_xla.lowering.targets.cpu.target import CPU

_BAND_QUERIES, _MAX_BANDS = 512, 8


@CPU.replaces(attention.attend)
def attend(given: Attending) -> tuple[Array, Array]:
    plain, length, mask = context.portable_form(attention.attend), given.query.shape[2], given.bias
    if given.first_query != 0 or given.dropout or not (isinstance(length, int) and length):
        return plain(given)
    # Bands end where the blocks of eager's kernel do, so that a NaN spoils no more rows than there.
    size, bands = _BAND_QUERIES * -(-length // (_BAND_QUERIES * _MAX_BANDS)), []
    for start in range(0, length, size):
        rows = slice(start, min(start + size, length))
        own = mask[..., rows, :] if mask is not None and mask.shape[-2] > 1 else mask
        key, value, own = within_reach(rows.stop, given.key, given.value, own)
        parts = {"query": given.query[:, :, rows], "key": key, "value": value, "bias": own}
        bands.append(plain(dataclasses.replace(given, first_query=start, **parts)))
    out, logsumexp = (jnp.concatenate(each, 2) for each in zip(*bands, strict=True))
    return out, logsumexp
