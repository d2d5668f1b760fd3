"""Finding the optimizers and modules that a function can reach, without running it."""

import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn, optim

from dynamo_xla.training import accelerate

_MAX_DEPTH = 8
_MAX_ITEMS = 64
_LIBRARIES = (
    "torch",
    "transformers",
    "numpy",
    "jax",
    "builtins",
    "logging",
    "dynamo_xla",
    "accelerate",
)
_TRAINING_NAMES = frozenset({"backward", "zero_grad", "grad"})
_LEAVES = (torch.Tensor, str, bytes, int, float, type(None), type)


@dataclass
class Reachable:
    optimizers: list[optim.Optimizer] = field(default_factory=list)
    #: accelerate's. The optimizers inside them are among `optimizers`.
    wrappers: list[optim.Optimizer] = field(default_factory=list)
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    #: Every attribute and global that the code on the way mentions.
    names: set[str] = field(default_factory=set)

    @property
    def trains(self) -> bool:
        return bool(self.names & _TRAINING_NAMES or (self.optimizers and "step" in self.names))

    def weight_names(self) -> dict[int, str]:
        """Names as in `state_dict()`, by `id`. The outermost module names a shared weight."""
        names: dict[int, str] = {}
        for module in self.modules:
            for name, weight in itertools.chain(module.named_parameters(), module.named_buffers()):
                if len(name) > len(names.get(id(weight), "")):
                    names[id(weight)] = name
        return names


def reach_of(function: Any, arguments: Iterable[Any], names: Iterable[str] = ()) -> Reachable:
    """Find a function's optimizers and modules, through arguments, closures, globals and
    attributes.
    """
    reach = Reachable(names=set(names))
    while True:
        known = len(reach.names)
        reach = Reachable(names=reach.names)
        _walk([function, *_methods(function, ("forward", "__call__")), *arguments], reach)
        if len(reach.names) == known:
            return reach


def _walk(level: list[Any], reach: Reachable) -> None:
    seen: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        following: list[Any] = []
        for value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                reach.tensors.append(value)
            elif isinstance(value, optim.Optimizer) and accelerate.is_wrapper(value):
                reach.wrappers.append(value)
                following.append(value.optimizer)  # type: ignore[attr-defined]
            elif isinstance(value, optim.Optimizer):
                reach.optimizers.append(value)
            elif isinstance(value, torch.amp.GradScaler):
                reach.scalers.append(value)
            elif not isinstance(value, _LEAVES):
                following += _neighbours(value, reach)
        level = following


def _neighbours(value: Any, reach: Reachable) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return _used_by(value, reach.names)
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, list | tuple | set | dict):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
    if isinstance(value, types.ModuleType) and _is_library(value.__name__):
        return ()
    attributes = getattr(value, "__dict__", {})
    found = [attributes[name] for name in reach.names & attributes.keys()]
    if isinstance(value, nn.Module):
        reach.modules.append(value)
        found += [child for name, child in value.named_children() if name in reach.names]
    for name in reach.names & set(getattr(type(value), "__slots__", ())):
        found.append(getattr(value, name, None))
    return [*found, *_methods(value, reach.names | {"__call__"})]


def _methods(value: Any, names: Iterable[str]) -> Iterator[Any]:
    for cls in type(value).__mro__:
        if not _is_library(cls.__module__):
            for name in vars(cls).keys() & names:
                member = vars(cls)[name]
                yield (
                    member.fget
                    if isinstance(member, property)
                    else getattr(member, "__func__", member)
                )


def _used_by(function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if _is_library(function.__globals__.get("__name__")):
        return
    used = _names_in(function.__code__)
    names |= used
    yield from (function.__globals__.get(name) for name in used)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return frozenset(code.co_names).union(*nested)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
