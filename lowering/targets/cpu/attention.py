"""Long causal attention in bands of queries, each with only the keys that it can see."""

import dataclasses
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops import attention
from dynamo_xla.lowering.ops.attention import Attending, within_reach
from dynamo_xla.lowering.targets.cpu.target import CPU

_BAND_QUERIES, _MAX_BANDS = 512, 8


@CPU.replaces(attention.attend)
def attend(given: Attending) -> tuple[Array, Array]:
    plain, length = context.portable_form(attention.attend), given.query.shape[2]
    is_static = isinstance(given.first_query, int) and isinstance(length, int)
    if not (is_static and length) or given.first_query or given.dropout:
        return plain(given)
    # Bands end where the blocks of eager's kernel do, so that a NaN spoils no more rows than there.
    size, bands = _BAND_QUERIES * -(-length // (_BAND_QUERIES * _MAX_BANDS)), []
    for start in range(0, length, size):
        stop = min(start + size, length)
        band = given.for_queries(operator.itemgetter(np.s_[:, :, start:stop]))
        key, value, bias = within_reach(stop, band.key, band.value, band.bias)
        parts = {"key": key, "value": value, "bias": bias}
        bands.append(plain(dataclasses.replace(band, first_query=start, **parts)))
    out, logsumexp = (jnp.concatenate(each, 2) for each in zip(*bands, strict=True))
    return out, logsumexp
