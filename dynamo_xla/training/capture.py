"""Calling a function through Dynamo with this backend and the settings that it needs."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from dynamo_xla.compat import capturing, dynamo, pytree
from dynamo_xla.frontend import entry
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph import interruptions
from dynamo_xla.graph.history import History
from dynamo_xla.graph.inputs import Cause, Interruption
from dynamo_xla.user_code import positional_names

_serial_numbers = itertools.count()
_ARGUMENT = r"L\['(args|kwargs)'\]\[([^\]]+)\]"


class NotCaptured(Exception):
    """The function cannot be one graph. Raised before anything has run."""

    def __init__(self, interruption: Interruption, *, lasting: bool = True) -> None:
        super().__init__(interruption.reason)
        self.interruption, self.lasting = interruption, lasting


def cannot_capture(reason: str, fix: str) -> NotCaptured:
    """For something that the user may take away again, such as a hook."""
    return NotCaptured(Interruption(Cause.BREAK, reason, fix, None), lasting=False)


class Capture:
    def __init__(
        self, function: Any, options: Options, history: History, *, whole_step: bool = False
    ) -> None:
        self.history, self.whole_step = history, whole_step
        self.backend = _Backend(options, history, whole_step, positional_names(function))
        self._patches = [
            capturing.dynamo_settings(whole_step=whole_step, full_graph=options.full_graph)
        ]
        if whole_step:
            dynamo.keep_none_constant_clean()
            function = _with_detached_results(function)
        self._one_graph = whole_step or options.full_graph
        self._compiled = torch.compile(  # type: ignore[call-overload]
            function, backend=self.backend, fullgraph=self._one_graph, isolate_recompiles=True
        )

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        undo = [patch() for patch in self._patches + self._int_patches(args, kwargs)]
        try:
            return self._compiled(*args, **kwargs)
        except (dynamo.Unsupported, dynamo.UserError, dynamo.UncapturedHigherOrderOpError) as error:
            if not self._one_graph:
                raise
            stack = getattr(error, "real_stack", None)
            raise NotCaptured(interruptions.from_dynamo(str(error), stack)) from None
        except dynamo.RecompileLimitHit:
            if not self._one_graph:
                raise
            raise NotCaptured(self._at_recompile_limit()) from None
        except dynamo.BackendCompilerFailed as error:
            if isinstance(error.inner_exception, ValueError):  # a mistake in the options
                raise error.inner_exception from None
            raise
        finally:
            for revert in reversed(undo):
                revert()

    def _int_patches(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """An int passed to a training step is most likely its index, so it starts out symbolic."""
        if not self.whole_step:
            return []
        sources = [f"L['args'][{i}]" for i, value in enumerate(args) if type(value) is int]
        sources += [f"L['kwargs'][{key!r}]" for key, value in kwargs.items() if type(value) is int]
        return (
            [capturing.dynamic_inputs(",".join(f"{re.escape(s)}$" for s in sources))]
            if sources
            else []
        )

    def _at_recompile_limit(self) -> Interruption:
        why = self.history.last_change
        reason = "Dynamo has recompiled it as often as it will" + (
            f", because {why}" if why else ""
        )
        fix = "Keep what changes in a tensor, or raise torch._dynamo.config.recompile_limit."
        return Interruption(Cause.BREAK, reason, fix, None)


@dataclasses.dataclass(eq=False)
class _Backend:
    """Dynamo keeps its backends for good, so this must not lead to the function or its model."""

    options: Options
    history: History
    whole_step: bool
    parameter_names: list[str]
    #: During a call: gives weights their names.
    weight_names: Callable[[], Mapping[int, str]] = dict
    __name__ = "xla"

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if self.whole_step and any(p.requires_grad for p in module.parameters()):
            reason = "Dynamo made a parameter a constant, which backward() would miss"
            return lambda *args: _raise(reason, "Do not mark parameters as static.")
        run = entry.compile_graph(
            module, example_inputs, self.options, self.history, self.weight_names(), self._renamed
        )
        leaves = [
            index
            for index, x in enumerate(example_inputs)
            if self.whole_step and isinstance(x, torch.Tensor) and x.requires_grad
        ]
        history = self.history

        def run_counted(*args: Any) -> Any:
            # A traced backward() would skip these hooks without a word.
            if leaves and any(capturing.has_gradient_hooks(args[index]) for index in leaves):
                raise cannot_capture(
                    "a parameter has a gradient hook",
                    "Remove the hook, and change `.grad` after backward() instead.",
                )
            history.calls += 1
            return run(*args)

        return dynamo.untraced(run_counted)

    def _renamed(self, source: str) -> str:
        """Dynamo's name for something that it reached through a wrapper, as the user wrote it."""

        def argument(match: re.Match[str]) -> str:
            if match[1] == "kwargs":
                return match[2].strip("'")
            position = int(match[2]) if match[2].isdecimal() else len(self.parameter_names)
            return (*self.parameter_names[position : position + 1], match[0])[0]

        return re.sub(_ARGUMENT, argument, source)


@dynamo.untraced
def _raise(reason: str, fix: str) -> None:
    raise cannot_capture(reason, fix)


@torch.compiler.assume_constant_result
def _backward_has_run() -> bool:
    return capturing.traced_a_backward()


@torch.compiler.assume_constant_result
def _prepare_trace() -> bool:
    capturing.keep_parameters_as_inputs()
    return True


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and not value.is_leaf else value


def _with_detached_results(function: Any) -> Callable[..., Any]:
    """Dynamo refuses to return a loss whose graph a traced backward() has used up."""

    def step(*args: Any, **kwargs: Any) -> Any:
        _prepare_trace()
        results = function(*args, **kwargs)
        return pytree.tree_map(_detached, results) if _backward_has_run() else results

    return capturing.with_own_code(step, f"step_{next(_serial_numbers)}")
