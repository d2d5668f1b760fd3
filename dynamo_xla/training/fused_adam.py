"""Adam and AdamW on the CPU's kernel, which makes one pass where XLA makes three."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.compat import symints
from dynamo_xla.kernels import adam
from dynamo_xla.lowering import context, program
from dynamo_xla.lowering.targets.cpu.kernels.target import is_large, kernel_rule, takes
from dynamo_xla.training import formulas, stock, update
from dynamo_xla.training.stock import UpdateSpec

_MOMENTS = "exp_avg", "exp_avg_sq"


@kernel_rule(update.optimizer_update)
def fused_adam(spec: str, numbers: Array, grad: Array, old: Sequence[Array]) -> list[Array] | None:
    given = UpdateSpec.decoded(spec)
    is_adam = stock.STOCK[given.kind].formula is formulas.adam
    if not is_adam or {*given.state} != {"step", *_MOMENTS}:
        return None
    state = dict(zip(given.state, old[1:], strict=True))
    arrays = [old[0], *(state[name] for name in _MOMENTS)]
    is_dense = symints.looks_contiguous(context.result_example())
    if not (takes(grad, *arrays) and is_large(grad) and is_dense):
        return None
    h = update.hyperparameters(given, update.unpacked(numbers), grad.dtype)
    step, (beta1, beta2) = state["step"].astype(np.float64) + 1, h.betas
    is_decoupled, failure = getattr(h, "decoupled_weight_decay", False), context.current().failure
    coefficients = adam.Coefficients(
        is_wanted=failure is None or failure[0] == 0,
        decay=1 - h.lr * h.weight_decay if is_decoupled else 1,
        l2=0 if is_decoupled else h.weight_decay,
        mean_share=1 - beta1,
        square_keep=beta2,
        square_share=1 - beta2,
        correction=1 / jnp.sqrt(1 - beta2**step),
        eps=h.eps,
        step_size=h.lr / (1 - beta1**step),
    )
    results = adam.adam(-grad if h.maximize else grad, arrays, coefficients)
    for new, before in zip(results, arrays, strict=True):
        program.note_kept_on_failure(new, before)
    state.update(zip(_MOMENTS, results[1:], strict=True), step=step)
    return [results[0], *state.values()]
