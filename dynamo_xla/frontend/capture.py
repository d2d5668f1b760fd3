"""Calling a function through Dynamo with this backend and the settings that it needs."""

import dataclasses
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from dynamo_xla.compat import capturing, dynamo, dynamo_messages, frames, pytree
from dynamo_xla.frontend import entry, graph_breaks, recompiles
from dynamo_xla.frontend.options import Options
from dynamo_xla.frontend.tracer import DynamicHints, Tracer
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.runtime import signals
from dynamo_xla.user_code import positional_names

_serial_numbers = itertools.count()


class NotCaptured(Exception):
    """The function cannot be one graph. Raised before anything has run."""

    def __init__(self, fallback: FallbackReason, *, lasting: bool = True) -> None:
        super().__init__(fallback.reason)
        self.fallback, self.lasting = fallback, lasting


def cannot_capture(reason: str, fix: str) -> NotCaptured:
    """Make the error for a cause that the user may remove again, such as a hook."""
    return NotCaptured(FallbackReason(Cause.BREAK, reason, fix, None), lasting=False)


class Capture:
    def __init__(
        self,
        function: Any,
        options: Options,
        history: History,
        *,
        whole_step: bool = False,
        hints: DynamicHints | None = None,
    ) -> None:
        self.history, self.whole_step = history, whole_step
        self.backend = _Backend(options, history, whole_step, positional_names(function))
        self._tracer = Tracer(
            history, hints or DynamicHints(), whole_step=whole_step, full_graph=options.full_graph
        )
        self._one_graph = whole_step or options.full_graph
        function = _with_detached_results(function) if whole_step else function
        self._compiled = frames.compiled(
            function, self.backend, self._tracer, one_graph=self._one_graph
        )

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._tracer.before_call(args, kwargs)
        try:
            if not self._one_graph:
                return self._compiled(*args, **kwargs)
            with signals.held():
                return self._compiled(*args, **kwargs)
        except (dynamo.Unsupported, dynamo.UserError, dynamo.UncapturedHigherOrderOpError) as error:
            if not self._one_graph:
                raise
            stack = getattr(error, "real_stack", None)
            raise NotCaptured(graph_breaks.from_dynamo(str(error), stack)) from None
        except dynamo.RecompileLimitHit:
            if not self._one_graph:
                raise
            raise NotCaptured(self._at_recompile_limit()) from None
        except Exception as error:
            cause = getattr(error, "inner_exception", None)
            if self.whole_step and self._tracer.has_raised(error):
                fallback = graph_breaks.from_crash(error)
                if isinstance(cause, NotImplementedError):
                    fix = "If gradients are sparse, make them dense."
                    fallback = dataclasses.replace(fallback, fix=fix)
                raise NotCaptured(fallback) from None
            if isinstance(cause, ValueError):  # a mistake in the options
                raise cause from None
            raise

    def _at_recompile_limit(self) -> FallbackReason:
        why = self.history.last_change
        reason = "Dynamo has recompiled it as often as it will" + (
            f", because {why}" if why else ""
        )
        return FallbackReason(Cause.BREAK, reason, recompiles.LIMIT_FIX, None)


class _Call(threading.local):
    """What a trace needs to know of the call that this thread is in."""

    weight_names: Callable[[], Mapping[int, str]] = staticmethod(dict)
    #: Asked once Dynamo has traced the function: why its graph must not run.
    unsupported_reason: Callable[[], str | None] = staticmethod(lambda: None)
    optimizers: Sequence[Any] = ()
    has_run = False

    def forget_optimizers(self) -> None:
        del self.weight_names, self.unsupported_reason, self.optimizers


def _is_on_a_gpu(inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)


@dataclasses.dataclass(eq=False)
class _Backend:
    """The backend of one captured function.

    Dynamo keeps backends for good, so it must not hold the model.
    """

    options: Options
    history: History
    whole_step: bool
    parameter_names: list[str]
    call: _Call = dataclasses.field(default_factory=_Call)
    __name__ = "xla"

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if self.whole_step and any(p.requires_grad for p in module.parameters()):
            reason = "Dynamo made a parameter a constant, which backward() would miss"
            return lambda *args: _raise(reason, "Do not mark parameters as static.")
        if unsupported_reason := self.call.unsupported_reason():
            return lambda *args: _raise(unsupported_reason, "Do that outside the function.")
        run = entry.compile_graph(
            module,
            example_inputs,
            self.options,
            self.history,
            self.call.weight_names(),
            self._renamed,
        )
        leaves = [
            index
            for index, x in enumerate(example_inputs)
            if self.whole_step and isinstance(x, torch.Tensor) and x.requires_grad
        ]
        history, call = self.history, self.call
        dropping = [at for at, each in enumerate(call.optimizers) if each.drops_gradients]
        # Only a GPU's memory is worth it: a step that then fails has lost the old gradients.
        if dropping and (not _is_on_a_gpu(example_inputs) or capturing.has_read_gradients()):
            dropping = []

        def run_counted(*args: Any) -> Any:
            # A traced backward() would skip these hooks without a word.
            if leaves and any(capturing.has_gradient_hooks(args[index]) for index in leaves):
                raise cannot_capture(
                    "a parameter has a gradient hook",
                    "Remove the hook, and change `.grad` after backward() instead.",
                )
            for at in dropping:  # Dynamo would hold the old gradients until the new ones exist
                call.optimizers[at].zero_grad()
            history.calls += 1
            call.has_run = True
            return run(*args)

        return dynamo.untraced(run_counted)

    def _renamed(self, source: str) -> str:
        """Dynamo's name for something that it reached through a wrapper, as the user wrote it."""
        return dynamo_messages.with_argument_names(source, self.parameter_names)


@dynamo.untraced
def _raise(reason: str, fix: str) -> None:
    raise cannot_capture(reason, fix)


@torch.compiler.assume_constant_result
def _backward_has_run() -> bool:
    return capturing.traced_a_backward()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and not value.is_leaf else value


def _with_detached_results(function: Any) -> Callable[..., Any]:
    """Wrap a function to detach its results.

    Dynamo refuses to return a loss after a traced backward().
    """
    # It runs among the function's own globals, so it has to close over all that it uses.
    # Dynamo would otherwise import the function's module, which a script may not have.
    backward_has_run, tree_map, detached = _backward_has_run, pytree.tree_map, _detached

    def step(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        return tree_map(detached, results) if backward_has_run() else results

    return capturing.with_own_code(step, f"step_{next(_serial_numbers)}", _globals_of(function))


def _globals_of(function: Any) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    entry_points = function, getattr(function, "forward", function), function.__call__
    spaces = (getattr(inspect.unwrap(each), "__globals__", None) for each in entry_points)
    found = next(filter(None, spaces), globals())
    is_importable = getattr(sys.modules.get(found.get("__name__", "")), "__dict__", None) is found
    return globals() if is_importable else found
