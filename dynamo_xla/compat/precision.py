"""How many bits torch lets float32 work on an accelerator lose, in JAX's words."""

from typing import NamedTuple

import torch

_AS_JAX_SAYS = {"highest": "highest", "high": "tensorfloat32", "medium": "bfloat16"}


class Precision(NamedTuple):
    matmuls: str
    convolutions: str
    recurrences: str
    #: torch's switch for it, by which users escape its NaNs.
    cudnn_attention: bool = False


def _switch(kind: str) -> str:
    """Read torch's TF32 switch for one kind of op.

    One that is "none" follows the more general ones.
    """
    read = torch._C._get_fp32_precision_getter
    found = read("cuda", kind), read("cuda", "all"), read("generic", "all")
    is_tf32 = next((each for each in found if each != "none"), "ieee") == "tf32"
    return "tensorfloat32" if is_tf32 else "highest"


def on_cuda() -> Precision:
    return Precision(
        _switch("matmul"), _switch("conv"), _switch("rnn"), torch.backends.cuda.cudnn_sdp_enabled()
    )


def elsewhere() -> Precision:
    try:
        matmuls = _AS_JAX_SAYS[torch.get_float32_matmul_precision()]
    except RuntimeError:  # it raises once the newer `fp32_precision` switches have been used
        matmuls = _switch("matmul")
    return Precision(matmuls, matmuls, matmuls)
