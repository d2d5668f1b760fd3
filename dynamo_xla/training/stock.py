"""The stock optimizers: their hyperparameters, and the state that a first step creates."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from dynamo_xla.training import formulas

Group = Mapping[str, Any]
FLAGS = ("maximize", "nesterov", "decoupled_weight_decay")
#: State with one number per parameter, which formulas get in float64.
SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass(frozen=True)
class Stock:
    formula: Callable[..., Any]
    #: Keys of a param group that are run-time inputs. A `*` marks a pair.
    hyperparameters: str
    #: The state's keys for a parameter in a group.
    state: Callable[[Tensor, Group], str]

    def values(self, group: Group) -> list[Any]:
        found: list[Any] = []
        for key in self.hyperparameters.split():
            found += group[key[1:]] if key.startswith("*") else [group[key]]
        return [math.nan if value is None else value for value in found]

    def named(self, values: Any) -> dict[str, Any]:
        remaining = iter(values)
        return {
            key.lstrip("*"): (next(remaining), next(remaining)) if "*" in key else next(remaining)
            for key in self.hyperparameters.split()
        }


def _sgd_state(p: Tensor, group: Group) -> str:
    return "momentum_buffer" + " step" * bool(group["dampening"]) if group["momentum"] else ""


def _rmsprop_state(p: Tensor, group: Group) -> str:
    extra = " momentum_buffer" * bool(group["momentum"]) + " grad_avg" * group["centered"]
    return f"step square_avg{extra}"


_ADAM = "lr *betas eps weight_decay"
STOCK = {
    "SGD": Stock(formulas.sgd, "lr momentum dampening weight_decay", _sgd_state),
    "Adam": Stock(
        formulas.adam,
        _ADAM,
        lambda p, g: "step exp_avg exp_avg_sq" + " max_exp_avg_sq" * g["amsgrad"],
    ),
    "Adamax": Stock(formulas.adamax, _ADAM, lambda p, g: "step exp_avg exp_inf"),
    "NAdam": Stock(
        formulas.nadam, f"{_ADAM} momentum_decay", lambda p, g: "step mu_product exp_avg exp_avg_sq"
    ),
    "RAdam": Stock(formulas.radam, _ADAM, lambda p, g: "step exp_avg exp_avg_sq"),
    "Adagrad": Stock(formulas.adagrad, "lr lr_decay eps weight_decay", lambda p, g: "step sum"),
    "Adadelta": Stock(
        formulas.adadelta, "lr rho eps weight_decay", lambda p, g: "step square_avg acc_delta"
    ),
    "RMSprop": Stock(formulas.rmsprop, "lr alpha eps momentum weight_decay", _rmsprop_state),
    "ASGD": Stock(formulas.asgd, "lr lambd alpha t0 weight_decay", lambda p, g: "step eta mu ax"),
    "Rprop": Stock(formulas.rprop, "*etas *step_sizes", lambda p, g: "step prev step_size"),
    "Adafactor": Stock(
        formulas.adafactor,
        "lr beta2_decay *eps d weight_decay",
        lambda p, g: "step row_var col_var" if p.dim() > 1 else "step variance",
    ),
}
#: Their first state depends on the learning rate at that step.
START_FROM_LR = ("ASGD", "Rprop")


def kind_of(optimizer: optim.Optimizer) -> str | None:
    """The stock optimizer whose `step` this one runs. AdamW runs Adam's."""
    step = inspect.unwrap(type(optimizer).step)
    return next((k for k in STOCK if inspect.unwrap(getattr(optim, k).step) is step), None)


def initial_state(key: str, p: Tensor, group: Group) -> Tensor:
    if key in SCALAR_STATE:
        value = {"step": 0.0, "eta": float(group["lr"])}.get(key, 1.0)
        double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        on_device = key in ("eta", "mu") or group.get("capturable") or group.get("fused")
        dtype = torch.float64 if double else torch.float32
        return torch.tensor(value, dtype=dtype, device=p.device if on_device else "cpu")
    if key == "row_var":
        return p.new_zeros(*p.shape[:-1], 1)
    if key == "col_var":
        return p.new_zeros(*p.shape[:-2], 1, p.shape[-1])
    fills = {"step_size": group["lr"], "sum": group.get("initial_accumulator_value", 0)}
    return torch.full_like(p, float(fills.get(key, 0)), requires_grad=False)
