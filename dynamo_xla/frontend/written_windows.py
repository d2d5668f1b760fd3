"""Writes through `unfold`. AOTAutograd would set all that its windows leave out to zero."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from dynamo_xla.compat import graphs, node_meta, pytree

_UNFOLDS = "unfold", torch.Tensor.unfold, torch.ops.aten.unfold, torch.ops.aten.unfold.default
_OPERATORS = "add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift"
_IN_PLACE = re.compile(rf"(__)?(setitem|i({_OPERATORS}))(__)?|(?!and_|or_|requires_grad_)\w*[^_]_")


class NoOtherView(Exception):
    """The windows overlap, or the last step reaches past the end."""


def take_as_other_views(module: GraphModule) -> None:
    graphs.rewrite_calls(module, _replace)


def _replace(node: Node) -> bool:
    if not (node.op.startswith("call") and node.target in _UNFOLDS and _is_written(node)):
        return False
    given: Any = torch.fx.map_arg(
        (node.args, node.kwargs), lambda x: x.meta.get(node_meta.DYNAMO_EXAMPLE)
    )
    if not _steps_fit(*given[0], **given[1]):
        raise NoOtherView
    node.op, node.target = "call_function", _windows
    return True


def _is_written(view: Node) -> bool:
    return any(
        _writes(user, view) or (_storages(user) & _storages(view) and _is_written(user))
        for user in view.users
    )


def _storages(node: Node) -> set[torch.UntypedStorage]:
    values = pytree.tree_leaves(node.meta.get(node_meta.DYNAMO_EXAMPLE))
    return {x.untyped_storage() for x in values if isinstance(x, Tensor) and not x.is_sparse}


def _writes(node: Node, view: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    is_in_place = _IN_PLACE.fullmatch(name) or node.kwargs.get("inplace")
    return node.kwargs.get("out") is view or bool(is_in_place and node.args[:1] == (view,))


def _steps_fit(x: Tensor, dimension: int, size: int, step: int) -> bool:
    if not (x.ndim and 0 < size <= step):
        return False
    return bool(((x.shape[dimension] - size) // step + 1) * step <= x.shape[dimension])


def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % x.ndim
    count = (x.shape[axis] - size) // step + 1
    steps = x.narrow(axis, 0, count * step).unflatten(axis, (count, step))
    return steps.narrow(axis + 1, 0, size).movedim(axis + 1, -1)
