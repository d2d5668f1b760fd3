"""What capturing a training step needs from autograd and Dynamo."""

import contextlib
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.symbolic_convert import tls as _translation
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables import builder as _builder
from torch._dynamo.variables import optimizer as _optimizer
from torch.nn.modules import module as _module

from dynamo_xla.compat.frames import compile_lock
from dynamo_xla.compat.patching import do_nothing, replaced


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _current_output() -> Any:
    translator = getattr(_translation, "current_tx", None)
    return translator and translator.output


def was_read_in_trace(container: object) -> bool:
    """Whether the code that Dynamo has traced so far looked at this dict, list or object."""
    output = _current_output()
    return output is not None and id(container) in output.side_effects.id_to_variable


def was_written_in_trace(container: object) -> bool:
    if not was_read_in_trace(container):
        return False
    effects = _current_output().side_effects
    return effects.is_modified(effects.id_to_variable[id(container)])


def traced_a_backward() -> bool:
    output = _current_output()
    return output is not None and bool(output.autograd_grad_consumed_grad_fns)


class _Unlogged(set[Any]):
    """A set that copies as empty. torch 2.11 logs its settings as JSON, and fails on functions."""

    def __deepcopy__(self, memo: Any) -> set[Any]:
        return set()


def dynamo_settings(*, whole_step: bool, full_graph: bool) -> dict[str, Any]:
    # transformers adds these to every logger.
    once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    settings = {
        "allow_rnn": True,
        "ignore_logging_functions": _Unlogged(torch._dynamo.config.ignore_logging_functions | once),
    }
    if whole_step:
        settings["trace_autograd_ops"] = True
        settings["allow_unspec_int_on_nn_module"] = True
        settings["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
        if getattr(torch._dynamo.config, "side_effect_replay_policy", None) == "info":
            settings["side_effect_replay_policy"] = "silent"  # or each `.grad` costs a traceback
    if full_graph:
        settings["trace_numpy"] = False  # `.numpy()` would be traced instead of refused
    return settings


def symbolic_from_the_start(patterns: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """While tracing within this, ints whose names in Dynamo match are never constants."""
    config: Any = torch.compiler.config
    wanted = [config.dynamic_sources, *(f"{each}$" for each in patterns)]
    return config.patch(dynamic_sources=",".join(filter(None, wanted)))


def uncompiled(function: Any) -> Any:
    """What `torch.compile` wrapped."""
    if isinstance(function, torch._dynamo.eval_frame.OptimizedModule):
        return function._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(function)


def with_own_code(function: Any, name: str, namespace: dict[str, Any]) -> Any:
    """Copy a function with its own code object and globals. Dynamo caches graphs by code object."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, namespace, name, None, function.__closure__)


def make_broadcast_traceable() -> None:
    """Map `dist.broadcast` to its functional form.

    Dynamo rewrites the other in-place collectives to functional ones, but not this one.
    """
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


#: The method that looks up a tensor's attribute, by its names in different versions.
_GET_ATTRIBUTE = ("var_getattr", "getattro_impl", "tp_getattro_impl")


@contextlib.contextmanager
def tracing_a_whole_step() -> Iterator[None]:
    """Keep Dynamo from two mistakes. The caller holds `compile_lock`, so no other trace sees it.

    Touching `optimizer.param_groups` pins the parameters as graph constants, for good. A traced
    backward() then finds nothing to differentiate, and silently does nothing.

    Reading a `.grad` that was traced as None stamps a source on the one shared None constant.
    From then on, any None that a compiled function returns may come back as that grad.
    """
    mark = torch._dynamo.decorators.mark_static_address
    name = next((each for each in _GET_ATTRIBUTE if each in vars(TensorVariable)), "var_getattr")
    look_up = getattr(TensorVariable, name)

    def mark_loosely(tensor: torch.Tensor, guard: bool = False) -> None:
        mark(tensor, guard=False)

    def look_up_cleanly(self: Any, tx: Any, attribute: str) -> Any:
        result = look_up(self, tx, attribute)
        if result is ConstantVariable.create(None):
            result.source = None
        return result

    with (
        replaced(torch._dynamo.decorators, "mark_static_address", mark_loosely),
        replaced(_optimizer.OptimizerVariable, "_set_capturable", do_nothing),
        replaced(_builder, "get_static_address_type", do_nothing),
        replaced(TensorVariable, name, look_up_cleanly),
    ):
        yield


def can_patch_dynamo() -> bool:
    with compile_lock, tracing_a_whole_step():
        return True


#: The public function would give it a new key each time, and Dynamo guards on keys.
_KEY = -1


def before_any_forward(hook: Callable[..., None] | None) -> None:
    if hook is None:
        _module._global_forward_pre_hooks.pop(_KEY, None)
    else:
        _module._global_forward_pre_hooks[_KEY] = hook


def has_forward_hooks(model: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) or any(
        part._forward_hooks or part._forward_pre_hooks for part in model.modules()
    )


def has_read_gradients() -> bool:
    """Whether the function being traced has read a `.grad` that was there before the call."""
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    return any(".grad" in guard.name and guard.create_fn_name() != "NONE_MATCH" for guard in guards)
