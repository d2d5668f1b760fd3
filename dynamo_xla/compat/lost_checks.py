"""Errors that eager raises and that tracing drops on older versions of torch."""

import contextlib
from collections.abc import Iterator

import torch
from torch._higher_order_ops import effects as _effects
from torch.fx import GraphModule

from dynamo_xla.compat import versions

_LINALG_CHECK = "aten::_linalg_check_errors"


@contextlib.contextmanager
def kept(module: GraphModule) -> Iterator[None]:
    """While AOTAutograd traces this graph of Dynamo's."""
    if versions.TORCH < (2, 13):
        _check_classes(module)
    with contextlib.ExitStack() as stack:
        if _effects._get_effect(_LINALG_CHECK) is None:  # so it would pass for dead code
            handle = _effects._register_effectful_op(_LINALG_CHECK, _effects._EffectType.ORDERED)
            stack.callback(handle.destroy)
        yield


def _check_classes(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            calls = [node for node in part.graph.nodes if node.target is torch._C._nn.one_hot]
            for node in calls:
                node.target = _checked_one_hot
            if calls:
                part.recompile()


def _checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    result = torch._C._nn.one_hot(input, num_classes)
    in_range = ((input >= 0) & (input < result.shape[-1])).all()
    torch._assert_async(in_range, "one_hot: class values must be from 0 to num_classes - 1")
    return result
