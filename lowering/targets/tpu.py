"""TPUs, which have no 64-bit floats.

Tensors of those fall back to eager. Python's floats, and what rules compute from them, become
float32.
"""

import torch
from torch.fx import Node

from dynamo_xla.compat import precision
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.target import Target

_WIDE = torch.float64, torch.complex128
#: Its float64 operand is a vector of Python's floats.
_OPTIMIZER_UPDATE = "dynamo_xla.optimizer_update.default"
#: In float32 their rules would be several digits short, or meet a pole.
_COMPUTED_IN_FLOAT64 = {
    *("linalg_matrix_exp", "exponential", "cauchy", "geometric", "multinomial"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "i0", "mvlgamma", "erfinv"),
}


def _refuses(node: Node) -> str | None:
    name = nodes.op_name(node)
    short = name.partition(".")[2].partition(".")[0]
    if short in _COMPUTED_IN_FLOAT64 or short.startswith("special_"):
        return "its rule computes in float64, which a TPU lacks"
    operands = [x for x in node.all_input_nodes if _is_wide(x) and nodes.example(x).dim()]
    if (operands and name != _OPTIMIZER_UPDATE) or (_is_wide(node) and not _is_a_scalar(node)):
        return "a TPU has no float64 or complex128"
    return None


def _is_wide(node: Node) -> bool:
    example = nodes.example(node)
    return any(x.dtype in _WIDE for x in nodes.tensors_in(example))


def _is_a_scalar(node: Node) -> bool:
    """Whether a 64-bit result only stands for a Python number, and ends up in narrower tensors."""
    example, users = nodes.example(node), node.users
    return (
        isinstance(example, torch.Tensor)
        and example.dim() == 0
        and all(map(_is_wide, (x for x in node.all_input_nodes if not nodes.is_number(x))))
        and all(x.op != "output" and not (_is_wide(x) and _refuses(x)) for x in users)
    )


TPU = Target("tpu", precision=precision.elsewhere, refuses=_refuses, has_float64=False)
