"""Two corrections to how AOTAutograd traces writes through views.

A write through `unfold` would zero all that its windows leave out, and a returned view of a
changed input would point into the wrong storage.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dynamo_xla.compat import dynamo, graphs, node_meta, pytree
from dynamo_xla.lowering import nodes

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


def take_from_inputs(graph: Graph) -> None:
    """Rewrite returned views of an updated input as views of the input itself.

    AOTAutograd traces a view of the new value, and then applies its strides and offset to the
    input's storage.
    """
    if not (positions := dynamo.input_views(graph)):
        return
    inputs, output = dynamo.new_values(graph), graph.output_node()

    def on_the_input(node: Node) -> Node | None:
        if node in inputs:
            return inputs[node]
        if not nodes.is_view(node):
            return None
        source = nodes.source_of(node)
        base = on_the_input(source)
        return base and graph.node_copy(node, lambda each: base if each is source else each)

    results = list(output.args[0])  # type: ignore[arg-type]
    with graph.inserting_before(output):
        for position in positions:
            results[position] = on_the_input(results[position]) or results[position]  # type: ignore[arg-type]
    output.args = (tuple(results),)
