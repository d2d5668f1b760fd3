"""The update of each stock optimizer, for one parameter, with no branch on a value.

torch's own code branches on the step count and on hyperparameters, which would make both part
of the compiled program. Each function changes `state` and returns the new parameter. `xp` is
NumPy or jax.numpy; `h` holds hyperparameters as float64 and flags as bools; `low` rounds a
float64 coefficient to the parameter's type, as torch does with a Python number.
"""

from collections.abc import Callable
from typing import Any

from jax.numpy import bfloat16

State = dict[str, Any]
Low = Callable[[Any], Any]


def _decayed(xp: Any, p: Any, g: Any, h: Any, low: Low) -> tuple[Any, Any]:
    if getattr(h, "decoupled_weight_decay", False):
        return p * low(1 - h.lr * h.weight_decay), g
    # Without decay, an infinite weight must not reach its gradient.
    return p, xp.where(h.weight_decay == 0, g, g + low(h.weight_decay) * p)


def _between(xp: Any, start: Any, end: Any, share: Any) -> Any:
    """Interpolate as `torch.lerp` does, from the nearer end."""
    is_near = share < 0.5
    return xp.where(is_near, start, end) + xp.where(is_near, share, share - 1) * (end - start)


def _mean(xp: Any, state: State, name: str, sample: Any, keep: Any, low: Low) -> Any:
    state[name] = _between(xp, state[name], sample, low(1 - keep))
    return state[name]


def _starting_from_lr(xp: Any, state: State, name: str, lr: Any) -> Any:
    return xp.where((state["step"] == 1) & xp.isnan(state[name]), lr, state[name])


def _mean_square(state: State, name: str, sample: Any, keep: Any, low: Low) -> Any:
    state[name] = state[name] * low(keep) + low(1 - keep) * sample * sample
    return state[name]


def sgd(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    if "momentum_buffer" in state:
        # The first gradient enters the buffer undamped.
        share = xp.where(state["step"] == 1, 1, 1 - h.dampening) if "step" in state else 1.0
        buffer = state["momentum_buffer"] = (
            state["momentum_buffer"] * low(h.momentum) + low(share) * g
        )
        g = g + low(h.momentum) * buffer if h.nesterov else buffer
    return p - low(h.lr) * g


def adam(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    step, (beta1, beta2) = state["step"], h.betas
    mean = _mean(xp, state, "exp_avg", g, beta1, low)
    square = _mean_square(state, "exp_avg_sq", g, beta2, low)
    if "max_exp_avg_sq" in state:
        square = state["max_exp_avg_sq"] = xp.maximum(state["max_exp_avg_sq"], square)
    denominator = xp.sqrt(square) * low(1 / xp.sqrt(1 - beta2**step)) + low(h.eps)
    return p - low(h.lr / (1 - beta1**step)) * mean / denominator


def adamax(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    beta1, beta2 = h.betas
    mean = _mean(xp, state, "exp_avg", g, beta1, low)
    state["exp_inf"] = xp.maximum(state["exp_inf"] * low(beta2), xp.abs(g) + low(h.eps))
    return p - low(h.lr / (1 - beta1 ** state["step"])) * mean / state["exp_inf"]


def nadam(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    step, (beta1, beta2) = state["step"], h.betas
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (step, step + 1))
    product = state["mu_product"] = state["mu_product"] * mu
    mean = _mean(xp, state, "exp_avg", g, beta1, low)
    square = _mean_square(state, "exp_avg_sq", g, beta2, low)
    denominator = xp.sqrt(square * low(1 / (1 - beta2**step))) + low(h.eps)
    p = p - low(h.lr * (1 - mu) / (1 - product)) * g / denominator
    return p - low(h.lr * mu_next / (1 - product * mu_next)) * mean / denominator


def radam(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    step, (beta1, beta2) = state["step"], h.betas
    mean = _mean(xp, state, "exp_avg", g, beta1, low)
    square = _mean_square(state, "exp_avg_sq", g, beta2, low)
    correction, limit = 1 - beta2**step, 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / correction
    rectifier = xp.sqrt(xp.abs((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)))
    adaptive = low(rectifier * xp.sqrt(correction)) / (xp.sqrt(square) + low(h.eps))
    return p - low(h.lr / (1 - beta1**step)) * mean * xp.where(rho > 5, adaptive, 1)


def adagrad(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    state["sum"] = state["sum"] + g * g
    rate = h.lr / (1 + (state["step"] - 1) * h.lr_decay)
    return p - low(rate) * g / (xp.sqrt(state["sum"]) + low(h.eps))


def adadelta(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    square = _mean_square(state, "square_avg", g, h.rho, low)
    delta = xp.sqrt(state["acc_delta"] + low(h.eps)) / xp.sqrt(square + low(h.eps)) * g
    _mean_square(state, "acc_delta", delta, h.rho, low)
    return p - low(h.lr) * delta


def rmsprop(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    variance = _mean_square(state, "square_avg", g, h.alpha, low)
    if "grad_avg" in state:
        variance = variance - _mean(xp, state, "grad_avg", g, h.alpha, low) ** 2
    change = g / (xp.sqrt(variance) + low(h.eps))
    if "momentum_buffer" in state:
        change = state["momentum_buffer"] = state["momentum_buffer"] * low(h.momentum) + change
    return p - low(h.lr) * change


def asgd(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    p, g = _decayed(xp, p, g, h, low)
    step, eta, mu = state["step"], _starting_from_lr(xp, state, "eta", h.lr), state["mu"]
    p = p * low(1 - h.lambd * eta) - low(eta) * g
    state["ax"] = xp.where(mu == 1, p, state["ax"] + (p - state["ax"]) * low(mu))
    state["eta"] = h.lr / (1 + h.lambd * h.lr * step) ** h.alpha
    state["mu"] = 1 / xp.maximum(1, step - h.t0)
    return p


def rprop(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    agreement = g * state["prev"]
    factor = xp.where(agreement > 0, low(h.etas[1]), xp.where(agreement < 0, low(h.etas[0]), 1))
    size = _starting_from_lr(xp, state, "step_size", low(h.lr))
    state["step_size"] = xp.clip(size * factor, *map(low, h.step_sizes))
    state["prev"] = xp.where(agreement < 0, 0, g)
    return p - xp.where(xp.isnan(g), 0, xp.sign(state["prev"])) * state["step_size"]


def adafactor(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    def root_mean_square(x: Any) -> Any:
        return xp.sqrt(xp.mean(x * x))

    step = state["step"]
    floor = low(xp.where(xp.isnan(h.eps[0]), h.machine_eps, h.eps[0]))
    keep = 1 - step**h.beta2_decay
    rate = xp.fmax(low(h.eps[1]), root_mean_square(p)) * low(xp.minimum(h.lr, step**-0.5))
    if "variance" in state:
        variance = _mean(xp, state, "variance", g * g, keep, low)
    else:
        rows = _mean(xp, state, "row_var", xp.mean(g * g, -1, keepdims=True), keep, low)
        columns = _mean(xp, state, "col_var", xp.mean(g * g, -2, keepdims=True), keep, low)
        variance = rows * columns / xp.maximum(xp.mean(rows, -2, keepdims=True), floor)
    change = g / xp.sqrt(xp.maximum(variance, floor * floor))
    clipping = xp.fmax(1, root_mean_square(change) / low(h.d))
    return p * low(1 - h.lr * h.weight_decay) - rate / clipping * change


def muon(xp: Any, p: Any, g: Any, state: State, h: Any, low: Low) -> Any:
    change = _mean(xp, state, "momentum_buffer", g, h.momentum, low)
    if h.nesterov:
        change = _between(xp, g, change, low(h.momentum))
    rows, columns = p.shape
    boosts = dict.fromkeys((None, "original"), max(1, rows / columns) ** 0.5)
    boosts["match_rms_adamw"] = 0.2 * max(rows, columns) ** 0.5
    turned = rows > columns
    direction = _orthogonalised(xp, change.T if turned else change, h).astype(p.dtype)
    rate = low(h.lr * boosts.get(h.adjust_lr_fn, 1))
    return p * low(1 - h.lr * h.weight_decay) - rate * (direction.T if turned else direction)


def _orthogonalised(xp: Any, x: Any, h: Any) -> Any:
    """Newton-Schulz steps. Each of eager's ops computes in float32, and rounds to bfloat16."""

    def rounded(value: Any) -> Any:
        return xp.asarray(value).astype(bfloat16).astype(xp.float32)

    a, b, c = (xp.asarray(each, xp.float32) for each in h.ns_coefficients)
    x = rounded(x)
    x = rounded(x / xp.maximum(rounded(xp.sqrt(xp.sum(x * x))), rounded(h.eps)))
    for _ in range(h.ns_steps):
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
    return x
