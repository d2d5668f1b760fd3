"""Errors that eager raises and that tracing drops on older versions of torch."""

import contextlib
from collections.abc import Iterator

import torch
from torch._higher_order_ops import effects as _effects
from torch.fx import GraphModule, Node

from dynamo_xla.compat import graphs, versions
from dynamo_xla.compat.patching import do_nothing

_LINALG_CHECK = "aten::_linalg_check_errors"


@contextlib.contextmanager
def kept(module: GraphModule) -> Iterator[None]:
    """While AOTAutograd traces this graph of Dynamo's."""
    if versions.TORCH < (2, 13):
        graphs.rewrite_calls(module, _check_classes)
    graphs.rewrite_calls(module, _drop_unwanted_weights)
    with contextlib.ExitStack() as stack:
        if _effects._get_effect(_LINALG_CHECK) is None:  # so it would pass for dead code
            handle = _effects._register_effectful_op(_LINALG_CHECK, _effects._EffectType.ORDERED)
            stack.callback(handle.destroy)
        yield


def _drop_unwanted_weights(node: Node) -> bool:
    """Tracing gives an empty tensor for attention weights that were not asked for; eager, None."""
    if node.target is not torch._native_multi_head_attention:
        return False
    if node.args[10] if len(node.args) > 10 else node.kwargs.get("need_weights", True):
        return False
    for weights in [user for user in node.users if user.args[1] == 1]:
        weights.target, weights.args = do_nothing, ()
    return True


def _check_classes(node: Node) -> bool:
    if node.target is not torch._C._nn.one_hot:
        return False
    node.target = _checked_one_hot
    return True


def _checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    result = torch._C._nn.one_hot(input, num_classes)
    in_range = ((input >= 0) & (input < result.shape[-1])).all()
    torch._assert_async(in_range, "one_hot: class values must be from 0 to num_classes - 1")
    return result
