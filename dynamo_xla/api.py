"""`dynamo_xla.compile`, which compiles a module, a function or a whole training step."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dynamo_xla.compat import capturing, modes
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.frontend.capture import Capture, NotCaptured
from dynamo_xla.frontend.options import Options
from dynamo_xla.frontend.tracer import DynamicHints
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.training import discovery
from dynamo_xla.training.step import TrainingStep
from dynamo_xla.user_code import SourceLine


def compile(
    fn: Any = None,
    *,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    **options: Any,
) -> Any:
    """Compile a module, a function, or a whole training step. Also works as a decorator.

    Args:
        full_graph: raise `GraphBreakError` unless each call is one XLA execution.
        name: the label in reports, analyses and profiles.
        max_different_graphs: raise `GraphBreakError` instead of compiling one executable more.
        options: those of `torch.compile(backend="xla", options=...)`.
    """
    parsed = Options.parse({"full_graph": full_graph, **options})
    limit = checked_limit(max_different_graphs)
    if fn is None:
        return functools.partial(
            compile, full_graph=full_graph, name=name, max_different_graphs=limit, **options
        )
    if not callable(fn):
        raise TypeError(
            f"dynamo_xla.compile takes a module or a function, not {type(fn).__name__}."
        )
    fn = uncompiled(fn)
    if isinstance(fn, nn.Module):
        return CompiledModule(fn, parsed, name, limit)
    inner = CompiledFunction(_late_bound(fn), parsed, name, limit)

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if modes.is_being_traced():
            return fn(*args, **kwargs)
        return inner.call(args, kwargs)

    compiled._xla_compiled = inner  # type: ignore[attr-defined]
    return compiled


def checked_limit(limit: Any) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValueError(f"max_different_graphs must be a whole number from 1 up, not {limit!r}.")
    return limit


def _late_bound(function: Any) -> Any:
    """Wrap `optimizer.step` so that each call looks it up, and finds the optimizer's proxy."""
    optimizer = getattr(function, "__self__", None)
    if not isinstance(optimizer, torch.optim.Optimizer) or function.__name__ != "step":
        return function

    def step(*args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    step.__wrapped__ = function  # type: ignore[attr-defined]  # leads discovery to the optimizer
    return step


def inside(function: Any) -> "CompiledFunction | None":
    return getattr(function, "_xla_compiled", None)


def expecting_many_shapes(compiled: Any) -> Any:
    """Turn off the warning of many compiles, for a caller that bounds the shapes itself."""
    compiled._xla_compiled.history.quiet = True
    return compiled


def uncompiled(function: Any) -> Any:
    """What `torch.compile` or `dynamo_xla.compile` wrapped."""
    inner = inside(function)
    if inner is None:
        return getattr(function, "_xla_plain", None) or capturing.uncompiled(function)
    if inspect.ismethod(function):
        return inner.function.__get__(function.__self__)
    return inner.function


class CompiledFunction:
    def __init__(
        self,
        function: Any,
        options: Options,
        name: str | None,
        limit: int | None,
        hints: DynamicHints | None = None,
    ) -> None:
        self.function, self.options, self._hints = function, options, hints
        name = name or getattr(function, "__name__", type(function).__name__)
        self.history = History(name, limit)
        self._plain: Capture | None = None
        self._training: TrainingStep | None = None
        self._names = {"step"}  # with an optimizer in reach, this name makes it a training step

    @torch.compiler.disable
    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        calls = self.history.calls
        try:
            results = self._dispatch(args, kwargs)
        except NotCaptured as failure:
            raise GraphBreakError(failure.fallback.message(self.history.name)) from None
        if self.history.calls == calls:
            events.record_fallback(self._skipped())
        return results

    def _dispatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._plain is not None:
            return self._plain(args, kwargs)
        reach = discovery.reach_of(self.function, [*args, *kwargs.values()], self._names)
        self._names = reach.names
        if self._training is None and not reach.trains:
            self._plain = Capture(self.function, self.options, self.history, hints=self._hints)
            return self._plain(args, kwargs)
        self._training = self._training or TrainingStep(self.function, self.options, self.history)
        return self._training(reach, args, kwargs)

    def _skipped(self) -> FallbackReason:
        code = getattr(getattr(self.function, "forward", self.function), "__code__", None)
        name = self.history.name
        return FallbackReason(
            Cause.BREAK,
            f"{name} ran wholly in eager: Dynamo found no tensor op to compile, or gave up on it",
            "Compile it with full_graph=True to see why.",
            code and SourceLine(code.co_filename, code.co_firstlineno, name),
            f"skipped frame: {name}",
        )


class CompiledModule(nn.Module):
    """A compiled module.

    It shares the module's attributes, so `state_dict()` keys and `train()` are the same.
    """

    __slots__ = ("_xla_compiled",)
    _xla_compiled: CompiledFunction

    def __init__(self, module: nn.Module, *settings: Any) -> None:
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "_xla_compiled", CompiledFunction(module, *settings))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.is_being_traced():
            return self._xla_compiled.function(*args, **kwargs)
        return self._xla_compiled.call(args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xla_compiled.function, name)

    def train(self, mode: bool = True) -> "CompiledModule":
        self._xla_compiled.function.train(mode)
        return self

    def __repr__(self) -> str:
        return f"CompiledModule({self._xla_compiled.function!r})"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        inner = self._xla_compiled
        history = inner.history
        return CompiledModule, (inner.function, inner.options, history.name, history.limit)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        module, *settings = self.__reduce__()[1]
        return CompiledModule(copy.deepcopy(module, memo), *settings)
