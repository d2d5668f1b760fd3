"""Private state and hooks of torch's optimizers and of `GradScaler`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import optimizer as _optimizer

_own_hooks: set[int] = set()


def after_every_eager_step(hook: Callable[..., None]) -> None:
    """Register a global post-step hook that a captured step leaves out."""

    def unless_traced(*args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            hook(*args)

    _own_hooks.add(_optimizer.register_optimizer_step_post_hook(unless_traced).id)


@functools.cache
def before_every_eager_step(hook: Callable[..., None]) -> None:
    """Register a global pre-step hook, once, that a captured step leaves out."""
    _own_hooks.add(_optimizer.register_optimizer_step_pre_hook(hook).id)


def is_initialised(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `Optimizer.__init__` has run. Wrappers subclass it for its type alone."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer._global_optimizer_pre_hooks.keys() - _own_hooks
        or _optimizer._global_optimizer_post_hooks.keys() - _own_hooks
    )


def without_step_hooks(step: Any) -> Callable[..., Any]:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def is_schedulers(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Record that the optimizer has stepped. Schedulers warn if they step first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_given_a_loss_scale(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a `GradScaler` is in the middle of a fused optimizer's step."""
    return any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf"))


def starts_state_like(optimizer: torch.optim.Optimizer, stock: Any) -> bool:
    own: Any = type(optimizer)
    ours, stocks = inspect.unwrap(own._init_group), inspect.unwrap(stock._init_group)
    return ours is stocks and "_init_group" not in vars(optimizer)


def add_to_each(counts: list[torch.Tensor], amount: int) -> None:
    torch._foreach_add_(counts, amount)


READY, UNSCALED, STEPPED = (stage.value for stage in OptState)
METHODS = "scale", "unscale_", "step", "update"
#: How far an optimizer is since the last update, and whether its gradients have overflowed.
Progress = tuple[int, Tensor | None]


def is_stock(scaler: GradScaler) -> bool:
    names = *METHODS, "_unscale_grads_", "_maybe_opt_step"
    return all(
        name not in vars(scaler) and getattr(type(scaler), name) is getattr(GradScaler, name)
        for name in names
    )


def scale_and_streak(scaler: Any) -> tuple[Tensor, Tensor]:
    """A scaler's scale, and its count of steps since the last overflow or growth."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
    return scaler._scale, scaler._growth_tracker


def progress_of(scaler: Any, optimizer_ids: list[int]) -> list[Progress]:
    states = (scaler._per_optimizer_states.get(each) for each in optimizer_ids)
    return [
        (state["stage"].value, functools.reduce(torch.add, state["found_inf_per_device"].values()))
        if state and state["found_inf_per_device"]
        else (READY, None)
        for state in states
    ]


def optimizers_under_way(scaler: Any) -> list[int]:
    return list(scaler._per_optimizer_states)


def set_progress(scaler: Any, progress: dict[int, Progress]) -> None:
    scaler._per_optimizer_states.clear()
    for optimizer_id, (stage, overflowed) in progress.items():
        if overflowed is not None:
            found = {overflowed.device: overflowed}
            state = scaler._per_optimizer_states[optimizer_id]
            state.update(stage=OptState(stage), found_inf_per_device=found)


def unscales_by_itself(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)
