"""The attention ops of CUDA graphs. They differ only in where they take the same arguments."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from dynamo_xla.compat import operators
from dynamo_xla.lowering.ops import attention, fused_attention
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.padded.products import hiding_junk_keys
from dynamo_xla.lowering.padded.treatment import (
    EXACT,
    ORDERED,
    Lowering,
    Operand,
    Treatment,
    leaves,
    treats,
)

#: Dropout goes by coordinates, which must be the same forward and backward.
_LABELS = ORDERED, EXACT, ORDERED
_OPS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


def _agree(query: Operand, key: Operand, value: Operand, bias: Operand | None) -> bool:
    """Tracing these ops does not tie the sizes that must be equal, so they may be two symbols."""
    batch, _, queries, _ = query.example.shape
    keys = key.example.shape[2]
    pairs = [(key.example.shape[0], batch), (value.example.shape[0], batch)]
    pairs += [(value.example.shape[2], keys)]
    if bias is not None:
        found = [1, 1, 1, *bias.example.shape][-4:]
        pairs += [(found[0], batch), (found[2], queries), (found[3], keys)]
    return all(str(size) in ("1", str(wanted)) for size, wanted in pairs)


@treats(*(getattr(aten, name + part).default for name in _OPS for part in ("", "_backward")))
def fused(result: Operand, *arguments: Any) -> Treatment | None:
    named = dict(zip(operators.argument_names(result.node.target), arguments, strict=True))  # type: ignore[arg-type]
    query, key, value, bias = map(named.get, ("query", "key", "value", "attn_bias"))
    is_backward, is_causal = arguments[0] is not query, named["is_causal"]
    of_bias = bias is not None and named.get("grad_input_mask", [False])[-1]
    assert query and key and value
    if not _agree(query, key, value, bias):
        return None

    def lower(op: Lowering) -> Any:
        assert query and key and value
        first = 0 if is_causal else None
        if is_causal and "flash" in str(result.node.target):
            lengths = op[key].size(2), op[query].size(2)
            first = 0 if lengths[0] == lengths[1] else lengths[0].true - lengths[1].true
        mask = op[bias].masked([-2] * is_backward, 0) if bias else None
        mask = hiding_junk_keys(op, query, [key, value], is_causal, mask)
        options = named["scale"], first, named["dropout_p"]
        if not is_backward:
            arrays = op[query].array, op[key].array, op[value].array
            return fused_attention.forward(*arrays, mask, *options)
        grad, queries = (op[x].masked([2], 0) for x in (arguments[0], query))
        seed = op[named["philox_seed"]].array.ravel()[0]
        given = attention.Attending(queries, op[key].array, op[value].array, mask, *options, seed)
        if of_bias and bias and mask is not None:
            given = dataclasses.replace(given, bias=jnp.broadcast_to(mask, op[bias].array.shape))
        found = attention.gradients(given, grad, of_bias)
        return [*found, None] if "grad_input_mask" in named and not of_bias else found

    operands: dict[Any, Any] = dict.fromkeys(leaves(arguments, Operand), _LABELS)
    scores = [*_LABELS, ORDERED]
    operands[bias] = scores[4 - bias.rank :] if bias else ()
    lengths = [named.get("max_q"), named.get("max_k")]
    return Treatment(operands, [_LABELS] * 3 + [scores], shapes=lengths, lower=lower)
