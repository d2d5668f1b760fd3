"""The dispatch mode, and its switch."""

import threading
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.compat import modes, operators
from dynamo_xla.eager.plans import run_op
from dynamo_xla.graph import events
from dynamo_xla.lowering import registry

aten = torch.ops.aten

#: These compute nothing: they allocate, read a value, or belong to torch's bookkeeping.
_LEFT_TO_TORCH = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty),
    *(aten.new_empty_strided, aten._local_scalar_dense, aten._unsafe_view, aten.is_pinned),
    *(aten.is_same_size, aten.is_set_to, aten._has_compatible_shallow_copy_type),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
}


class _XlaMode(modes.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not {Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # a tensor subclass first turns the op into plain ones
        if not _thread.enabled or not isinstance(op, operators.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "aten" and operators.is_composite(op) and not registry.rule_for(op):
            with self:  # under inference_mode these arrive whole, and may return views
                return op.decompose(*args, **kwargs)
        if _computes_nothing(op):
            return op(*args, **kwargs)
        return run_op(op, args, kwargs)


def _computes_nothing(op: Any) -> bool:
    return (
        op.is_view
        or op.overloadpacket in _LEFT_TO_TORCH
        or torch.Tag.inplace_view in op.tags
        or op.namespace in ("profiler", "prim")
    )


class _PerThread(threading.local):
    enabled = False
    mode: _XlaMode | None = None


_thread = _PerThread()


def _switch(enable: bool) -> None:
    _thread.enabled = enable
    if enable and _thread.mode is None:
        _thread.mode = _XlaMode().__enter__()
    # Under another dispatch mode ours cannot leave the stack, so it stays and passes ops on.
    elif not enable and _thread.mode is not None and modes.innermost_mode() is _thread.mode:
        _thread.mode.__exit__(None, None, None)
        _thread.mode = None


class eager_mode:
    """Run ops outside compiled functions through XLA, one execution each, on this thread.

    A plain call switches the mode; as a context manager it switches back at the end.
    """

    def __init__(self, enable: bool = True) -> None:
        self._before = _thread.enabled
        events.starting()
        _switch(enable)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)
