"""Rotary position embeddings, which pair each feature of a head with one of its other half."""

from jax import Array

from dynamo_xla.kernels.heads import Heads
from dynamo_xla.kernels.language import Value, loop, rounded, tasks, vectors
from dynamo_xla.kernels.launch import Result, launch, require_equal


def _rotary(
    x: Heads, cos: Heads, sin: Heads, out: Heads, sizes: tuple[Value, Value, Value]
) -> None:
    (rows, heads, tokens), half, dtype = sizes, x.features // 2, out.data.dtype
    for row, token in tasks(rows, tokens):
        for head in loop(heads):
            source, cosines, sines, result = (y.at(row, head, token) for y in (x, cos, sin, out))
            for at, tail in vectors(half):
                low, high = (source + at).load(tail), (source + half + at).load(tail)
                for place, own, other in ((at, low, -high), (at + half, high, low)):
                    terms = own * (cosines + place).load(tail), other * (sines + place).load(tail)
                    (result + place).store(
                        rounded(terms[0], dtype) + rounded(terms[1], dtype), tail
                    )


def rotary(x: Array, cos: Array, sin: Array, *, heads_inside: bool) -> Array:
    """`x` is [row, head, token, feature]. The others may have size 1 in all but the last."""
    operands = Heads.of(x, heads_inside=heads_inside), Heads.of(cos), Heads.of(sin)
    for each in operands:
        each.require(*x.shape)
    require_equal((x.shape[3] % 2, 0))
    out = Heads.of(Result(x.shape, x.dtype), heads_inside=heads_inside)
    (result,) = launch(_rotary, *operands, out, x.shape[:3], work=x.size)
    return result.swapaxes(1, 2) if heads_inside else result
