"""Tracing interpolation as the one op that eager runs.

torch's tracing would take it apart into indexing, whose backward pass is a serial scatter.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from dynamo_xla.compat import graphs, operators

_NAMES = [
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
]


def keep_whole(module: GraphModule) -> None:
    functions = {F.interpolate, *(getattr(torch._C._nn, name) for name in _NAMES)}

    def wrap(node: Node) -> bool:
        if node.op != "call_function" or node.target not in functions:
            return False
        node.target = _traced_whole(node.target)
        return True

    graphs.rewrite_calls(module, wrap)


def _traced_whole(function: Any) -> Callable[..., Any]:
    def interpolate(*args: Any, **kwargs: Any) -> Any:
        is_whole = all(map(_suits_the_native_op, tree_leaves((args, kwargs))))
        with _without_python_kernels() if is_whole else contextlib.nullcontext():
            return function(*args, **kwargs)

    return interpolate


def _suits_the_native_op(argument: Any) -> bool:
    """It cannot be traced with symbolic sizes, and no rule takes integers."""
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() and all(type(size) is int for size in argument.shape)
    return not isinstance(argument, torch.SymInt | torch.SymFloat)


def _without_python_kernels() -> contextlib.AbstractContextManager[None]:
    packets = [getattr(torch.ops.aten, name) for name in _NAMES]
    return operators.traced_as({op: None for each in packets for op in (each.default, each.vec)})
