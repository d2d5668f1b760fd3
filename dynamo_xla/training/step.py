"""Running a training step: as one graph where that is possible, in pieces where it is not."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import optim

from dynamo_xla.compat import dynamo
from dynamo_xla.errors import warn_once
from dynamo_xla.frontend.capture import Capture, NotCaptured, cannot_capture
from dynamo_xla.frontend.options import Options
from dynamo_xla.frontend.sharding import STATE_SUFFIX
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.runtime import signals
from dynamo_xla.runtime.memory import writeback
from dynamo_xla.training import accelerate, capture_checks, loss_scale, optimizer_proxy
from dynamo_xla.training.discovery import Reachable
from dynamo_xla.training.optimizer_proxy import Pairs, StockOptimizerProxy


class TrainingStep:
    def __init__(self, function: Any, options: Options, history: History) -> None:
        self.options, self.history = options, history
        self.whole = Capture(function, options, history, whole_step=True)
        self.in_pieces = Capture(function, dataclasses.replace(options, full_graph=False), history)
        self.update = Capture(
            StockOptimizerProxy.step, options, History(f"{history.name} (optimizer)")
        )
        self._given_up: NotCaptured | None = None
        self.closure = Capture(_call, self.in_pieces.backend.options, history)

    def __call__(self, reach: Reachable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # One order for all steps, so that two which share optimizers cannot deadlock.
        pairs = [
            (each, optimizer_proxy.proxy_for(each)) for each in sorted(reach.optimizers, key=id)
        ]
        with contextlib.ExitStack() as turns:
            for _, proxy in pairs:
                turns.enter_context(proxy.lock)
            failure = self._given_up
            if failure is None:
                try:
                    return self._as_one_graph(reach, pairs, args, kwargs)
                except NotCaptured as error:
                    # What has already had an effect is never run again.
                    if self.options.full_graph or self.whole.backend.call.has_run:
                        raise
                    failure = NotCaptured(error.fallback)
                    self._given_up = failure if error.lasting else None
            writeback.sync_to_host()
            self._explain(failure)
            return self._in_pieces(pairs, args, kwargs)

    def _as_one_graph(self, reach: Reachable, pairs: Pairs, args: Any, kwargs: Any) -> Any:
        call = self.whole.backend.call
        vars(call).clear()
        for pair in pairs:
            if reason := capture_checks.before_call(*pair) or capture_checks.in_gradients(pair[0]):
                raise cannot_capture(reason, "Call optimizer.step() outside the function.")
        # Each updated tensor gets a new array. Those alone would bring on full collections.
        with signals.held(), collecting_rarely(), contextlib.ExitStack() as stack:
            call.weight_names = functools.partial(_weight_names, reach, pairs)
            call.unsupported_reason = lambda: next(
                filter(None, starmap(capture_checks.in_trace, pairs)), None
            )
            call.optimizers = [proxy for _, proxy in pairs]
            stack.callback(call.forget_optimizers)
            for optimizer, proxy in pairs:
                proxy.prepare(optimizer)
                stack.callback(proxy.finish, optimizer)
                methods = {"step": proxy.step, "zero_grad": proxy.zero_grad}
                stack.enter_context(optimizer_proxy.shadowing(optimizer, **methods))
            for wrapper in reach.wrappers:
                stack.enter_context(
                    optimizer_proxy.shadowing(wrapper, **accelerate.traceable_methods(wrapper))
                )
            for scaler in reach.scalers:
                stack.enter_context(loss_scale.proxied(scaler, pairs))
            if self.options.resident:
                stack.enter_context(writeback.defer_writeback(reach.modules, reach.optimizers))
            return self.whole(args, kwargs)

    def _explain(self, failure: NotCaptured) -> None:
        fallback = failure.fallback
        events.about_to_fall_back(fallback)
        events.step_split(fallback)
        warn_once(
            ("split step", id(self), fallback.reason),
            f"{self.history.name} runs as several graphs, because {fallback}. {fallback.fix}",
        )

    def _in_pieces(self, pairs: Pairs, args: Any, kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for optimizer, proxy in pairs:
                if isinstance(proxy, StockOptimizerProxy) and not capture_checks.before_call(
                    optimizer, proxy
                ):
                    step = functools.partial(self._step_alone, optimizer, proxy, optimizer.step)
                elif isinstance(optimizer, optim.LBFGS):
                    step = functools.partial(optimizer.step)
                else:
                    continue
                stack.enter_context(optimizer_proxy.shadowing(optimizer, step=self._untraced(step)))
            return self.in_pieces(args, kwargs)

    def _step_alone(
        self,
        optimizer: optim.Optimizer,
        proxy: StockOptimizerProxy,
        stock_step: Callable[[], Any],
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """The update as a graph of its own, with hyperparameters still run-time inputs."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        if reason := capture_checks.at_step(optimizer, proxy) or capture_checks.in_gradients(
            optimizer
        ):
            op = f"{type(optimizer).__name__}.step"
            reason = f"{op} runs in eager, because {reason}"
            events.record_fallback(
                FallbackReason(Cause.FALLBACK, reason, "The results are the same.", None, op)
            )
            stock_step()
            return loss
        with signals.held():
            proxy.prepare(optimizer)
            try:
                self.update((proxy,), {})
            finally:
                proxy.finish(optimizer)
        return loss

    def _untraced(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Keep Dynamo out of `step`, but compile the closure that it calls."""

        def optimizer_step(closure: Callable[[], Any] | None = None) -> Any:
            return step(closure and functools.partial(self.closure, (closure,), {}))

        return dynamo.untraced(optimizer_step)


def _call(closure: Callable[[], Any]) -> Any:
    return closure()


def _weight_names(reach: Reachable, pairs: Pairs) -> dict[int, str]:
    """Name weights and state for sharding. State goes by its parameter's name."""
    names = reach.weight_names()
    for _, proxy in pairs:
        for state, p in proxy.state_owners():
            names[id(state)] = f"{names.get(id(p), 'parameter')}{STATE_SUFFIX}"
    return names
