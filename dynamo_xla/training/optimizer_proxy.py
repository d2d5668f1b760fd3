"""Plain objects that Dynamo traces in place of an optimizer's `step` and `zero_grad`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from dynamo_xla.compat import capturing, modes, optimizers
from dynamo_xla.runtime import async_errors
from dynamo_xla.training import stock
from dynamo_xla.training.update import update_in_place


class OptimizerProxy:
    """Traces a custom optimizer's own `step`, without the graph breaks that torch adds."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.lock = threading.RLock()
        self.groups: list[dict[str, Any]] = optimizer.param_groups
        self.stepped: tuple[int, ...] = ()
        self.twin: Any = None
        #: Whether the trace under way has set the gradients to None.
        self.drops_gradients = False

    def prepare(self, optimizer: optim.Optimizer) -> None:
        self.groups, self.stepped = optimizer.param_groups, ()
        self.twin = self.twin or _plain_twin(optimizer)
        self.twin.__dict__ = optimizer.__dict__

    def finish(self, optimizer: optim.Optimizer) -> None:
        self.drops_gradients = False
        if self.stepped:
            optimizers.mark_stepped(optimizer)

    @torch.compiler.assume_constant_result
    def _note_dropping(self) -> bool:
        self.drops_gradients = True
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._note_dropping()
        for group in self.groups:
            for p in group["params"]:
                if set_to_none:
                    p.grad = None
                elif p.grad is not None:
                    p.grad.zero_()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self.stepped = (0,)
        return type(self.twin).step(self.twin, *args, **kwargs)

    def state_owners(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each state tensor, with its parameter."""
        for p, state in self.twin.state.items():
            yield from ((value, p) for value in state.values() if isinstance(value, Tensor))


def _plain_twin(optimizer: optim.Optimizer) -> Any:
    """The optimizer's methods on a class that Dynamo gives no special padding rule."""
    own = [cls for cls in reversed(type(optimizer).__mro__) if cls not in (optim.Optimizer, object)]
    members = {k: v for cls in own for k, v in vars(cls).items() if not k.startswith("__")}
    members["step"] = optimizers.without_step_hooks(type(optimizer).step)
    return type(type(optimizer).__name__, (), members)()


class StockOptimizerProxy(OptimizerProxy):
    """Traces a stock optimizer.

    Hyperparameters are one tensor per group, and state is made ahead.
    """

    def __init__(self, optimizer: optim.Optimizer, kind: str) -> None:
        super().__init__(optimizer)
        self.kind, self.stock = kind, stock.STOCK[kind]
        self.numbers: list[Tensor] = []
        #: Per parameter: its group, its encoded `UpdateSpec`, and itself with its state.
        self.updates: list[tuple[int, str, list[Tensor]]] = []
        self._loaded: list[list[float]] = []
        #: State that is not the optimizer's yet, or never will be, by `id` of the parameter.
        self._made: dict[int, dict[str, Tensor]] = {}
        #: Per group: hyperparameters that are tensors, by position. They are read in the graph.
        self._tensors: list[dict[int, Tensor]] = []
        #: Per group: its switches and its list of parameters, as `updates` was made for them.
        self._prepared: list[tuple[list[Any], list[Tensor]]] = []
        #: Whether the trace under way has changed one of those before the step.
        self.is_outdated = False
        #: For each step of this call: whether a `GradScaler` skipped it, or None without one.
        self.skips: tuple[Tensor | None, ...] = ()
        #: Per parameter: where its state has a count that the host advances, or -1. Bringing a
        #: count back from a GPU would make the host wait.
        self._host_counts: list[int] = []
        self._counted: tuple[int, ...] = ()

    def prepare(self, optimizer: optim.Optimizer) -> None:
        self.groups, self.stepped, self.updates = optimizer.param_groups, (), []
        self._prepared = [(_switches(group), group["params"]) for group in self.groups]
        self._tensors, self.is_outdated, self.skips = [], False, ()
        self._host_counts, self._counted = [], ()
        del self.numbers[len(self.groups) :]
        for index, group in enumerate(self.groups):
            self._load_numbers(index, group)
            for p in group["params"]:
                spec, state = stock.UpdateSpec.of(self.kind, p, group), optimizer.state.get(p) or {}
                if any(state.get(key) is None for key in spec.state):
                    state = self._completed(p, group, optimizer.defaults, spec.state, state)
                tensors = [p, *(state[key] for key in spec.state)]
                self.updates.append((index, spec.encoded(), tensors))
                is_apart = "step" in spec.state and is_on_the_host(state["step"], p)
                self._host_counts.append(1 + spec.state.index("step") if is_apart else -1)

    def _load_numbers(self, index: int, group: stock.Group) -> None:
        given = self.stock.values(group)
        tensors = {at: value for at, value in enumerate(given) if isinstance(value, Tensor)}
        self._tensors.append(tensors)
        values = [0.0 if at in tensors else float(value) for at, value in enumerate(given)]
        if index == len(self.numbers) or values != self._loaded[index]:
            device = next((tensor.device for tensor in tensors.values()), "cpu")
            with modes.plain_torch():
                self.numbers[index : index + 1] = [
                    torch.tensor(values, dtype=torch.float64, device=device)
                ]
            self._loaded[index : index + 1] = [values]

    def _completed(
        self, p: Tensor, group: stock.Group, defaults: stock.Group, keys: Sequence[str], state: Any
    ) -> Any:
        made = self._made.setdefault(id(p), {})
        present = {key: value for key, value in state.items() if value is not None}
        for key in keys:
            if key not in present and key not in made:
                with modes.plain_torch():
                    made[key] = stock.initial_state(key, p, group, defaults)
        if self.kind == "SGD" and "step" in keys:
            # SGD counts no steps. This count only tells the first from the rest.
            made["step"].data.fill_("momentum_buffer" in present)
        return made | present

    def finish(self, optimizer: optim.Optimizer) -> None:
        """Hand the new state to the optimizer.

        Only parameters that were stepped get any, as in eager.
        """
        super().finish(optimizer)
        if counts := [self.updates[i][2][self._host_counts[i]] for i in self._counted]:
            optimizers.add_to_each(counts, 1)
            async_errors.if_it_has_failed(functools.partial(optimizers.add_to_each, counts, -1))
        for index in self.stepped if self._made and self._keeps_state(optimizer) else ():
            p, *used = self.updates[index][2]
            prepared = self._made.pop(id(p), {}).items()
            made = {key: state for key, state in prepared if any(state is each for each in used)}
            if self.kind == "SGD" and "step" in made:
                self._made[id(p)] = {"step": made.pop("step")}
            if made:
                optimizer.state[p].update(made)
        self.updates = []  # state that the user drops must not live on here

    def _keeps_state(self, optimizer: optim.Optimizer) -> bool:
        """Whether a skipped step still creates state, as a fused Adam's does."""
        is_fused = optimizers.unscales_by_itself(optimizer) and self.kind != "SGD"
        return is_fused or not all(self.skips)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.step_unless(None)
        return loss

    def step_unless(self, skips: Tensor | None) -> None:
        numbers = [self._current_numbers(index) for index in range(len(self.numbers))]
        stepped, counted = [], []
        with torch.no_grad():
            for index, (group, spec, tensors) in enumerate(self.updates):
                if tensors[0].grad is None:
                    continue
                at = self._host_counts[index] if skips is None else -1
                if at >= 0 and (earlier := self._counted.count(index)):
                    tensors = [*tensors[:at], tensors[at] + earlier, *tensors[at + 1 :]]
                update_in_place(spec, numbers[group], tensors[0].grad, tensors, skips, at)
                stepped.append(index)
                if at >= 0:
                    counted.append(index)
        self.stepped += tuple(stepped)
        self._counted += tuple(counted)
        self.skips += (skips,)

    @torch.compiler.assume_constant_result
    def _was_written(self, group: int) -> bool:
        return capturing.was_written_in_trace(self.groups[group])

    @torch.compiler.assume_constant_result
    def _mark_outdated(self) -> bool:
        self.is_outdated = True
        return True

    def _current_numbers(self, index: int) -> Tensor:
        """Read a group's hyperparameters again. The function may have set its own learning rate."""
        loaded, changed = self.numbers[index], self._tensors[index]
        if self._was_written(index):
            group, (switches, parameters) = self.groups[index], self._prepared[index]
            if _switches(group) != switches or group["params"] is not parameters:
                self._mark_outdated()
            changed = dict(enumerate(self.stock.values(group)))
        if not changed:
            return loaded
        one = loaded.new_ones(())
        values = [one * changed[at] if at in changed else loaded[at] for at in range(len(loaded))]
        return torch.stack([value.reshape(()) for value in values])

    def state_owners(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((state, tensors[0]) for _, _, tensors in self.updates for state in tensors[1:])


def is_on_the_host(count: Tensor, parameter: Tensor) -> bool:
    return count.is_cpu and not parameter.is_cpu


def _switches(group: stock.Group) -> list[Any]:
    switches = [bool(group.get(key)) for key in stock.SWITCHES]
    return switches + [group.get(key) for key in stock.CONSTANTS]


Pairs = Sequence[tuple[optim.Optimizer, OptimizerProxy]]
_stand_ins: weakref.WeakKeyDictionary[optim.Optimizer, OptimizerProxy] = weakref.WeakKeyDictionary()
_creation_lock = threading.Lock()


def proxy_for(optimizer: optim.Optimizer) -> OptimizerProxy:
    with _creation_lock:
        if optimizer not in _stand_ins:
            kind = stock.kind_of(optimizer)
            _stand_ins[optimizer] = (
                StockOptimizerProxy(optimizer, kind) if kind else OptimizerProxy(optimizer)
            )
        return _stand_ins[optimizer]


@contextlib.contextmanager
def shadowing(owner: object, **methods: Callable[..., Any]) -> Iterator[None]:
    """Put methods on the instance, where a scheduler puts its own `step` too."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in methods if name in attributes}
    try:
        attributes.update(methods)
        yield
    finally:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(before)
