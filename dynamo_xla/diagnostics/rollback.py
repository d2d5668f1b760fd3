"""Undoing what one call does to weights, gradients, optimizers and the random state."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.compat import modes, operators, pytree
from dynamo_xla.training.discovery import Reachable


class Rollback(modes.TorchDispatchMode):
    """Saves each tensor before its first write: eager ones here, XLA's through `save`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.is_mutable(op):
            named = operators.by_name(op, args, kwargs or {})
            self.save(
                pytree.tree_leaves([named.get(name) for name in operators.written_arguments(op)])
            )
        return op(*args, **(kwargs or {}))

    def save(self, tensors: Iterable[Any]) -> None:
        with modes.plain_torch():
            for tensor in tensors:
                if isinstance(tensor, Tensor) and id(tensor) not in self._saved:
                    self._saved[id(tensor)] = tensor, tensor.detach().clone()

    def restore(self) -> None:
        # Latest first: of two views of one memory, the one saved earlier has the older values.
        for tensor, before in reversed(self._saved.values()):
            if tensor.shape == before.shape:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(before)


@contextlib.contextmanager
def rolled_back(reach: Reachable) -> Iterator[Rollback]:
    rollback = Rollback()
    parameters = [p for module in reach.modules for p in module.parameters()]
    parameters += [p for o in reach.optimizers for group in o.param_groups for p in group["params"]]
    grads = [(t, t.grad) for t in parameters + reach.tensors if t.is_leaf]
    states = [{p: dict(state) for p, state in o.state.items()} for o in reach.optimizers]
    groups = [(group, dict(group)) for o in reach.optimizers for group in o.param_groups]
    # Batch norm writes its statistics without saying so in its schema.
    rollback.save(buffer for module in reach.modules for buffer in module.buffers())
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())), rollback:
            yield rollback
    finally:
        rollback.restore()
        for tensor, grad in grads:
            tensor.grad = grad
        for optimizer, state in zip(reach.optimizers, states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)
        for group, before in groups:
            group.update(before)
