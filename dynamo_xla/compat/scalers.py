"""The state of a `GradScaler`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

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
    """The streak counts the steps since the last overflow or growth."""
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
