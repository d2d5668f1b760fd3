"""The optimizer that accelerate's `prepare` returns: a wrapper around the user's own."""

import sys
from collections.abc import Callable
from typing import Any

from torch import optim


def is_wrapper(optimizer: optim.Optimizer) -> bool:
    """Whether it only passes calls on. With a loss scale, or under torch_xla, it does more."""
    library = sys.modules.get("accelerate.optimizer")
    if library is None or type(optimizer) is not library.AcceleratedOptimizer:
        return False
    wrapper: Any = optimizer
    is_replaced = vars(wrapper).keys() & {"step", "zero_grad"}
    is_plain = wrapper.scaler is None and wrapper.accelerator_state.distributed_type != "XLA"
    return is_plain and not is_replaced and not type(wrapper.optimizer).__name__.endswith("Lomo")


def traceable_methods(wrapper: Any) -> dict[str, Callable[..., Any]]:
    """`step` and `zero_grad` without the wrapper's introspection, which breaks the graph."""
    inner, state = wrapper.optimizer, wrapper.gradient_state

    def step(closure: Callable[[], Any] | None = None) -> None:
        if state.sync_gradients:
            inner.step(closure)

    def zero_grad(set_to_none: bool | None = None) -> None:
        if state.sync_gradients:
            inner.zero_grad(set_to_none=set_to_none is not False)

    return {"step": step, "zero_grad": zero_grad}
