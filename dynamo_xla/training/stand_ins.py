"""Plain objects that Dynamo traces in place of an optimizer's `step` and `zero_grad`."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from dynamo_xla.compat import capturing, modes
from dynamo_xla.training import stock
from dynamo_xla.training.update import update_in_place


class StandIn:
    """For an optimizer that is not a stock one: its own `step`, without torch's graph breaks."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.lock = threading.RLock()
        self.groups: list[dict[str, Any]] = optimizer.param_groups
        self.stepped: tuple[int, ...] = ()
        self.twin: Any = None

    def prepare(self, optimizer: optim.Optimizer) -> None:
        self.groups, self.stepped = optimizer.param_groups, ()
        self.twin = self.twin or _plain_twin(optimizer)
        self.twin.__dict__ = optimizer.__dict__

    def finish(self, optimizer: optim.Optimizer) -> None:
        if self.stepped:
            capturing.mark_stepped(optimizer)

    def zero_grad(self, set_to_none: bool = True) -> None:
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
    """The optimizer's methods on a class that Dynamo gives no special treatment."""
    own = [cls for cls in reversed(type(optimizer).__mro__) if cls not in (optim.Optimizer, object)]
    members = {k: v for cls in own for k, v in vars(cls).items() if not k.startswith("__")}
    members["step"] = capturing.without_step_hooks(type(optimizer).step)
    return type(type(optimizer).__name__, (), members)()


class StockStandIn(StandIn):
    """Hyperparameters become one tensor per group, and missing state is made ahead of the step."""

    def __init__(self, optimizer: optim.Optimizer, kind: str) -> None:
        super().__init__(optimizer)
        self.kind, self.stock = kind, stock.STOCK[kind]
        self.numbers: list[Tensor] = []
        #: Per parameter: its group, its recipe (see `update.py`), and itself with its state.
        self.slots: list[tuple[int, str, list[Tensor]]] = []
        self._loaded: list[list[float]] = []
        #: State that is not the optimizer's yet, or never will be, by `id` of the parameter.
        self._made: dict[int, dict[str, Tensor]] = {}
        self._first_lr: dict[int, float] = {}

    def prepare(self, optimizer: optim.Optimizer) -> None:
        self.groups, self.stepped, self.slots = optimizer.param_groups, (), []
        del self.numbers[len(self.groups) :]
        for index, group in enumerate(self.groups):
            self._load_numbers(index, group)
            flags = " ".join(flag for flag in stock.FLAGS if group.get(flag))
            for p in group["params"]:
                names = self.stock.state(p, group) if p.requires_grad or p.grad is not None else ""
                keys, state = names.split(), optimizer.state.get(p) or {}
                if any(state.get(key) is None for key in keys):
                    state = self._completed(p, group, keys, state)
                self.slots.append(
                    (index, f"{self.kind};{flags};{names}", [p, *(state[key] for key in keys)])
                )

    def _load_numbers(self, index: int, group: stock.Group) -> None:
        values = [float(value) for value in self.stock.values(group)]
        if index == len(self.numbers) or values != self._loaded[index]:
            with modes.plain_torch():
                self.numbers[index : index + 1] = [
                    torch.tensor(values, dtype=torch.float64, device="cpu")
                ]
            self._loaded[index : index + 1] = [values]

    def _completed(self, p: Tensor, group: stock.Group, keys: list[str], state: Any) -> Any:
        made, lr = self._made.setdefault(id(p), {}), float(group["lr"])
        if self.kind in stock.START_FROM_LR and self._first_lr.get(id(p)) != lr:
            made.clear()
            self._first_lr[id(p)] = lr
        present = {key: value for key, value in state.items() if value is not None}
        for key in keys:
            if key not in present and key not in made:
                with modes.plain_torch():
                    made[key] = stock.initial_state(key, p, group)
        if self.kind == "SGD" and "step" in keys:
            # SGD counts no steps. This count only tells the first from the rest.
            made["step"].data.fill_("momentum_buffer" in present)
        return made | present

    def finish(self, optimizer: optim.Optimizer) -> None:
        """Only parameters that were stepped get state, as in eager."""
        super().finish(optimizer)
        for index in self.stepped if self._made else ():
            p = self.slots[index][2][0]
            made = self._made.pop(id(p), {})
            if self.kind == "SGD" and "step" in made:
                self._made[id(p)] = {"step": made.pop("step")}
            if made:
                optimizer.state[p].update(made)
        self.slots = []  # state that the user drops must not live on here

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        numbers = [
            self._traced_numbers(self.groups[index]) if self._was_written(index) else loaded
            for index, loaded in enumerate(self.numbers)
        ]
        stepped = []
        with torch.no_grad():
            for index, (group, recipe, tensors) in enumerate(self.slots):
                if tensors[0].grad is not None:
                    update_in_place(recipe, numbers[group], tensors[0].grad, tensors)
                    stepped.append(index)
        self.stepped += tuple(stepped)
        return loss

    @torch.compiler.assume_constant_result
    def _was_written(self, group: int) -> bool:
        return capturing.was_written_in_trace(self.groups[group])

    def _traced_numbers(self, group: stock.Group) -> Tensor:
        """For a function that sets its own learning rate."""
        one = torch.ones((), dtype=torch.float64)
        return torch.stack([one * value for value in self.stock.values(group)])

    def state_owners(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((state, tensors[0]) for _, _, tensors in self.slots for state in tensors[1:])


_stand_ins: weakref.WeakKeyDictionary[optim.Optimizer, StandIn] = weakref.WeakKeyDictionary()
_creation_lock = threading.Lock()


def stand_in_for(optimizer: optim.Optimizer) -> StandIn:
    with _creation_lock:
        if optimizer not in _stand_ins:
            kind = stock.kind_of(optimizer)
            _stand_ins[optimizer] = StockStandIn(optimizer, kind) if kind else StandIn(optimizer)
        return _stand_ins[optimizer]


def obstacle(optimizer: optim.Optimizer) -> str | None:
    """What a stand-in would silently leave out."""
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        return "LBFGS reads the loss to decide how often to evaluate it"
    if capturing.has_step_hooks(optimizer):
        return f"{name} has step hooks"
    own_step = vars(optimizer).get("step")
    if "zero_grad" in vars(optimizer) or not (
        own_step is None or capturing.is_schedulers(own_step)
    ):
        return f"{name}'s step or zero_grad has been replaced on the instance"
    if inspect.unwrap(type(optimizer).zero_grad) is not inspect.unwrap(optim.Optimizer.zero_grad):
        return f"{name} has a zero_grad of its own"
    if optimizer.defaults.get("differentiable"):
        return f"{name} is differentiable"
    if any(p.is_complex() for group in optimizer.param_groups for p in group["params"]):
        return f"{name} has complex parameters"
    return None


@contextlib.contextmanager
def shadowing(optimizer: optim.Optimizer, **methods: Callable[..., Any]) -> Iterator[None]:
    """Put methods on the instance, where a scheduler puts its own `step` too."""
    attributes = vars(optimizer)
    before = {name: attributes[name] for name in methods if name in attributes}
    try:
        attributes.update(methods)
        yield
    finally:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(before)
