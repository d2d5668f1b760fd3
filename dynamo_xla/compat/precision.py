"""How many bits torch lets a float32 product on an accelerator lose."""

import torch

_AS_JAX_SAYS = {"highest": "highest", "high": "tensorfloat32", "medium": "bfloat16"}


def float32_products() -> str:
    try:
        return _AS_JAX_SAYS[torch.get_float32_matmul_precision()]
    except RuntimeError:  # it raises once the newer `fp32_precision` switches have been used
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "tensorfloat32" if is_tf32 else "highest"
