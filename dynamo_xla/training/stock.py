"""The stock optimizers: their hyperparameters, and the state that a first step creates."""

import functools
import inspect
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim

from dynamo_xla.training import formulas

Group = Mapping[str, Any]
FLAGS = ("maximize", "nesterov", "decoupled_weight_decay")
#: The keys of a param group that decide an `UpdateSpec`, by being zero or not.
SWITCHES = (*FLAGS, "amsgrad", "centered", "momentum", "dampening")
#: State with one number per parameter, which formulas get in float64.
SCALAR_STATE = ("step", "mu_product", "eta", "mu")
#: Keys of a param group whose values are part of an `UpdateSpec`.
CONSTANTS = ("ns_steps", "adjust_lr_fn")
#: Hyperparameters that are several numbers. So is Adafactor's `eps`.
_LENGTHS = {"betas": 2, "etas": 2, "step_sizes": 2, "ns_coefficients": 3}


@dataclass(frozen=True)
class Stock:
    formula: Callable[..., Any]
    #: Keys of a param group that are run-time inputs.
    hyperparameters: tuple[str, ...]
    #: The state's keys for a parameter in a group.
    state: Callable[[Tensor, Group], tuple[str, ...]]
    lengths: Mapping[str, int] = field(default_factory=_LENGTHS.copy)

    def values(self, group: Group) -> list[Any]:
        found: list[Any] = []
        for key in self.hyperparameters:
            found += group[key] if key in self.lengths else [group[key]]
        return [math.nan if value is None else value for value in found]

    def named(self, values: Any) -> dict[str, Any]:
        remaining = iter(values)
        return {
            key: [*itertools.islice(remaining, self.lengths[key])]
            if key in self.lengths
            else next(remaining)
            for key in self.hyperparameters
        }


def _always(*keys: str) -> Callable[[Tensor, Group], tuple[str, ...]]:
    return lambda p, group: keys


def _those_that_hold(**conditions: Any) -> tuple[str, ...]:
    return tuple(key for key, holds in conditions.items() if holds)


def _sgd_state(p: Tensor, group: Group) -> tuple[str, ...]:
    momentum = group["momentum"]
    return _those_that_hold(momentum_buffer=momentum, step=momentum and group["dampening"])


def _adam_state(p: Tensor, group: Group) -> tuple[str, ...]:
    return "step", "exp_avg", "exp_avg_sq", *_those_that_hold(max_exp_avg_sq=group["amsgrad"])


def _rmsprop_state(p: Tensor, group: Group) -> tuple[str, ...]:
    extra = _those_that_hold(momentum_buffer=group["momentum"] > 0, grad_avg=group["centered"])
    return "step", "square_avg", *extra


def _adafactor_state(p: Tensor, group: Group) -> tuple[str, ...]:
    return ("step", "row_var", "col_var") if p.dim() > 1 else ("step", "variance")


_ADAM = "lr", "betas", "eps", "weight_decay"
STOCK = {
    "SGD": Stock(formulas.sgd, ("lr", "momentum", "dampening", "weight_decay"), _sgd_state),
    "Adam": Stock(formulas.adam, _ADAM, _adam_state),
    "Adamax": Stock(formulas.adamax, _ADAM, _always("step", "exp_avg", "exp_inf")),
    "NAdam": Stock(
        formulas.nadam,
        (*_ADAM, "momentum_decay"),
        _always("step", "mu_product", "exp_avg", "exp_avg_sq"),
    ),
    "RAdam": Stock(formulas.radam, _ADAM, _always("step", "exp_avg", "exp_avg_sq")),
    "Adagrad": Stock(
        formulas.adagrad, ("lr", "lr_decay", "eps", "weight_decay"), _always("step", "sum")
    ),
    "Adadelta": Stock(
        formulas.adadelta,
        ("lr", "rho", "eps", "weight_decay"),
        _always("step", "square_avg", "acc_delta"),
    ),
    "RMSprop": Stock(
        formulas.rmsprop, ("lr", "alpha", "eps", "momentum", "weight_decay"), _rmsprop_state
    ),
    "ASGD": Stock(
        formulas.asgd,
        ("lr", "lambd", "alpha", "t0", "weight_decay"),
        _always("step", "eta", "mu", "ax"),
    ),
    "Rprop": Stock(
        formulas.rprop, ("lr", "etas", "step_sizes"), _always("step", "prev", "step_size")
    ),
    "Adafactor": Stock(
        formulas.adafactor,
        ("lr", "beta2_decay", "eps", "d", "weight_decay"),
        _adafactor_state,
        lengths={"eps": 2},
    ),
    "Muon": Stock(
        formulas.muon,
        ("lr", "momentum", "ns_coefficients", "eps", "weight_decay"),
        _always("momentum_buffer"),
    ),
}


@dataclass(frozen=True)
class UpdateSpec:
    """The part of one parameter's update that is compiled into the program."""

    kind: str
    #: Those of `FLAGS` that are on.
    flags: Sequence[str]
    state: Sequence[str]
    constants: Mapping[str, Any]

    @classmethod
    def of(cls, kind: str, p: Tensor, group: Group) -> "UpdateSpec":
        may_step = p.requires_grad or p.grad is not None
        flags = tuple(flag for flag in FLAGS if group.get(flag))
        constants = {key: group[key] for key in CONSTANTS if key in group}
        return cls(kind, flags, STOCK[kind].state(p, group) if may_step else (), constants)

    def encoded(self) -> str:
        """The spec as a string, since an op's argument cannot be an object."""
        return _encoded(self.kind, self.flags, self.state, *self.constants.items())

    @classmethod
    def decoded(cls, text: str) -> "UpdateSpec":
        kind, flags, state, *constants = json.loads(text)
        return cls(kind, tuple(flags), tuple(state), dict(constants))


@functools.lru_cache(maxsize=256)
def _encoded(*parts: Any) -> str:
    return json.dumps(parts)


def kind_of(optimizer: optim.Optimizer) -> str | None:
    """The stock optimizer whose `step` this one runs. AdamW runs Adam's."""
    step = inspect.unwrap(type(optimizer).step)
    return next((k for k in STOCK if inspect.unwrap(getattr(optim, k).step) is step), None)


def initial_state(key: str, p: Tensor, group: Group, defaults: Group) -> Tensor:
    """Make one piece of state.

    If it starts from the learning rate it is NaN, and the first step sets it.
    """
    if key in SCALAR_STATE:
        value = {"step": 0.0, "eta": math.nan}.get(key, 1.0)
        double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        on_device = key in ("eta", "mu") or group.get("capturable") or group.get("fused")
        dtype = torch.float64 if double else torch.float32
        return torch.tensor(value, dtype=dtype, device=p.device if on_device else "cpu")
    if key == "row_var":
        return p.new_zeros(*p.shape[:-1], 1)
    if key == "col_var":
        return p.new_zeros(*p.shape[:-2], 1, p.shape[-1])
    fills = {"step_size": math.nan, "sum": defaults.get("initial_accumulator_value", 0)}
    return torch.full_like(p, float(fills.get(key, 0)), requires_grad=False)
