"""Why an optimizer cannot be captured: whatever its proxy would silently leave out of a step."""

import functools
import inspect
from typing import Any

from torch import Tensor, optim

from dynamo_xla.compat import capturing, modes, optimizers
from dynamo_xla.training import stock
from dynamo_xla.training.optimizer_proxy import OptimizerProxy, StockOptimizerProxy

#: Arguments that only choose torch's kernels, or that are covered elsewhere.
_HARMLESS = {"params", "foreach", "fused", "capturable", "differentiable"}
_HARMLESS |= {"initial_accumulator_value", *stock.SWITCHES, *stock.CONSTANTS}


def before_call(optimizer: optim.Optimizer, proxy: OptimizerProxy) -> str | None:
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        return "LBFGS reads the loss to decide how often to evaluate it"
    if not optimizers.is_initialised(optimizer):
        return f"{name} wraps another optimizer"
    if optimizers.has_step_hooks(optimizer):
        return f"{name} has step hooks"
    own_step = vars(optimizer).get("step")
    if "zero_grad" in vars(optimizer) or not (
        own_step is None or optimizers.is_schedulers(own_step)
    ):
        return f"{name}'s step or zero_grad has been replaced on the instance"
    if inspect.unwrap(type(optimizer).zero_grad) is not inspect.unwrap(optim.Optimizer.zero_grad):
        return f"{name} has a zero_grad of its own"
    return at_step(optimizer, proxy)


def at_step(optimizer: optim.Optimizer, proxy: OptimizerProxy) -> str | None:
    """The reasons that can also arise between the start of a split step and its update."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if any(each.get("differentiable") for each in (optimizer.defaults, *groups)):
        return f"{name} is differentiable"
    if any(p.is_complex() for group in groups for p in group["params"]):
        return f"{name} has complex parameters"
    subclasses = {
        type(p) for group in groups for p in group["params"] if modes.dispatches_itself(p)
    }
    if subclasses:
        return f"{name}'s parameters are of the tensor subclass {subclasses.pop().__name__}"
    if not isinstance(proxy, StockOptimizerProxy):
        return None
    if optimizers.is_given_a_loss_scale(optimizer):
        return f"a GradScaler leaves unscaling to the fused {name}"
    if not optimizers.starts_state_like(optimizer, getattr(optim, proxy.kind)):
        return f"{name} gathers its parameters and state in a way of its own"
    if proxy.kind == "Muon" and any(
        group["ns_steps"] >= 100 or any(p.dim() != 2 for p in group["params"]) for group in groups
    ):
        return f"{name} has 100 steps or more, or a parameter that is no matrix"
    for key, default in unknown_arguments(proxy.kind).items():
        if any(group.get(key, default) != default for group in groups):
            return f"{name}'s argument {key} is newer than this release of dynamo-xla"
    counts = (state.get("step") for state in optimizer.state.values())
    if not all(count is None or isinstance(count, Tensor) for count in counts):
        return f"{name} has a step count that is not a tensor"
    return None


def in_gradients(optimizer: optim.Optimizer) -> str | None:
    grads = (p.grad for group in optimizer.param_groups for p in group["params"])
    return "a gradient is sparse" if any(g is not None and g.is_sparse for g in grads) else None


def in_trace(optimizer: optim.Optimizer, proxy: OptimizerProxy) -> str | None:
    """What the code that Dynamo has just traced does to a stock optimizer."""
    if not isinstance(proxy, StockOptimizerProxy):
        return None
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if proxy.is_outdated:
        return f"it changes which state or formula {name} uses"
    holders = optimizer, optimizer.state, *optimizer.state.values(), groups
    if any(map(capturing.was_written_in_trace, [*holders, *(g["params"] for g in groups)])):
        return f"it replaces some of {name}'s state, attributes or parameters"
    if not optimizer.state and capturing.was_read_in_trace(optimizer.state):
        return f"it reads {name}'s state in the step that creates it"
    return None


@functools.cache
def unknown_arguments(kind: str) -> dict[str, Any]:
    """The arguments that this torch's optimizer has and our formula lacks, with their defaults."""
    known = {*stock.STOCK[kind].hyperparameters, *_HARMLESS}
    parameters = inspect.signature(getattr(optim, kind)).parameters
    return {key: each.default for key, each in parameters.items() if key not in known}
