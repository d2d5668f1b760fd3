"""What capturing a training step needs from torch's optimizers, autograd and Dynamo."""

import logging
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo.symbolic_convert import tls as _translation
from torch.optim import optimizer as _optimizer


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer._global_optimizer_pre_hooks
        or _optimizer._global_optimizer_post_hooks
    )


def without_step_hooks(step: Any) -> Callable[..., Any]:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def is_schedulers(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn if they step before this is set."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _current_output() -> Any:
    translator = getattr(_translation, "current_tx", None)
    return translator and translator.output


def was_written_in_trace(container: object) -> bool:
    """Whether the code that Dynamo has traced so far changed this dict."""
    output = _current_output()
    variable = output.side_effects.id_to_variable.get(id(container)) if output else None
    return variable is not None and output.side_effects.is_modified(variable)


def traced_a_backward() -> bool:
    output = _current_output()
    return output is not None and bool(output.autograd_grad_consumed_grad_fns)


def dynamo_settings(*, whole_step: bool, full_graph: bool) -> Callable[[], Callable[[], None]]:
    """A quick function that applies settings on this thread, and returns one that undoes them."""
    config = torch._dynamo.config
    # transformers adds these to every logger.
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    settings = {
        "allow_rnn": True,
        "ignore_logging_functions": config.ignore_logging_functions | once,
    }
    if whole_step:
        settings["trace_autograd_ops"] = True
        settings["allow_unspec_int_on_nn_module"] = True
        settings["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
    if full_graph:
        settings["trace_numpy"] = False  # `.numpy()` would be traced instead of refused
    return config._make_closure_patcher(**settings)  # type: ignore[attr-defined]


def dynamic_inputs(pattern: str) -> Callable[[], Callable[[], None]]:
    """Like `dynamo_settings`: ints whose source matches are symbolic from the first call."""
    config: Any = torch.compiler.config
    return config._make_closure_patcher(dynamic_sources=f"{config.dynamic_sources},{pattern}")


def uncompiled(function: Any) -> Any:
    """What `torch.compile` wrapped."""
    if isinstance(function, torch._dynamo.eval_frame.OptimizedModule):
        return function._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(function)


def with_own_code(function: Any, name: str) -> Any:
    """Dynamo keeps its graphs and its record of changing sizes by code object and name."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name, None, function.__closure__)


def make_broadcast_traceable() -> None:
    """Dynamo rewrites the other in-place collectives to functional ones, but not this one."""
    from torch.distributed import _functional_collectives as functional

    def broadcast_inplace(
        tensor: torch.Tensor,
        src: int | None = None,
        group: Any = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> None:
        group = group or torch.distributed.group.WORLD
        if group_src is None:
            group_src = torch.distributed.get_process_group_ranks(group).index(src)  # type: ignore[arg-type]
        tensor.copy_(functional.broadcast(tensor, group_src, group))

    functional.broadcast_inplace = broadcast_inplace  # type: ignore[attr-defined]
    functional.traceable_collective_remaps.setdefault(
        torch.distributed.broadcast, broadcast_inplace
    )


def undo_module_compile(module: torch.nn.Module) -> None:
    """Reverse `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def prefer_dynamic(tensor: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def keep_parameters_as_inputs() -> None:
    """For the rest of the current trace.

    Touching `optimizer.param_groups` makes Dynamo pin the parameters as graph constants, for
    good. A traced backward() then finds nothing to differentiate, and silently does nothing.
    """
    from torch._dynamo.variables import builder, optimizer

    if (output := _current_output()) is None:
        return
    mark = torch._dynamo.decorators.mark_static_address

    def mark_loosely(tensor: torch.Tensor, guard: bool = False) -> None:
        mark(tensor, guard=False)

    for patch in (
        mock.patch.object(torch._dynamo.decorators, "mark_static_address", mark_loosely),
        mock.patch.object(optimizer.OptimizerVariable, "_set_capturable"),
        mock.patch.object(builder, "get_static_address_type", lambda tensor: None),
    ):
        patch.start()
        output.add_cleanup_hook(patch.stop)
