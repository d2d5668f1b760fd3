"""Whether a node can be lowered. The partitioner, `full_graph` and export share this answer."""

from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import node_meta, operators, symints
from dynamo_xla.dtypes import FLOAT8, TO_NUMPY
from dynamo_xla.lowering import expansion, nodes, registry

aten = torch.ops.aten

READS_VALUE = "it reads a tensor's value into Python"
SHAPE_FROM_DATA = "its output shape depends on the data"
_MAX_EXPANSION_DEPTH = 24


def unsupported_reason(node: Node, _expanding: tuple[Any, ...] = ()) -> str | None:
    """Why XLA cannot run this node, or None if it can."""
    if reason := types_refusal(node):
        return reason
    rule = registry.rule_for(node.target)
    if rule is not None:
        reason = rule.refuses(node) if rule.refuses else None
        for subgraph in nodes.subgraphs(node):
            reason = reason or graph_refusal(subgraph.graph, _expanding)
        return reason
    tags = getattr(node.target, "tags", ())
    if torch.Tag.data_dependent_output in tags:
        return READS_VALUE
    if torch.Tag.dynamic_output_shape in tags or node.meta.get(node_meta.DATA_DEPENDENT_SIZES):
        return SHAPE_FROM_DATA
    if registry.decomposition_for(node.target) is None or operators.is_mutable(node.target):
        return "it has no rule"
    if _expanding.count(node.target) > 1 or len(_expanding) > _MAX_EXPANSION_DEPTH:
        return "it has no rule"
    try:
        graph = _trial_expansion(node)
    except expansion.NotExpandable as error:
        return str(error)
    return graph_refusal(graph, (*_expanding, node.target))


def graph_refusal(graph: Graph, _expanding: tuple[Any, ...] = ()) -> str | None:
    for node in graph.nodes:
        if is_tensor_op(node) and (reason := unsupported_reason(node, _expanding)):
            return f"it needs {nodes.op_name(node)}, and {reason}"
    return None


def types_refusal(node: Node) -> str | None:
    tensors = nodes.tensors_in(nodes.example([node, *node.all_input_nodes]))
    if any(tensor.dtype in FLOAT8 for tensor in tensors) and not _takes_float8(node):
        return "float8 is only moved, converted and multiplied"
    return next(filter(None, map(tensor_refusal, tensors)), None)


def _takes_float8(node: Node) -> bool:
    moves = "_to_copy", "clone", "copy", "copy_", "cat", "_scaled_mm"
    return nodes.is_view(node) or nodes.op_name(node).partition(".")[2].partition(".")[0] in moves


def tensor_refusal(tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return "XLA takes only dense tensors"
    if tensor.dtype not in TO_NUMPY:
        return f"XLA does not take {tensor.dtype}"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"XLA does not take {tensor.device.type} tensors"
    return None


def is_tensor_op(node: Node) -> bool:
    """Whether a node computes tensors. Inputs, tuple access and arithmetic on sizes do not."""
    if node.op != "call_function" or nodes.is_getitem(node):
        return False
    if node.target is aten._local_scalar_dense.default:
        return True
    return not (is_size_query(node) or is_size_arithmetic(node))


def is_size_query(node: Node) -> bool:
    return node.target in _SIZE_QUERIES


def is_size_arithmetic(node: Node) -> bool:
    if isinstance(node.target, operators.OpOverload | operators.HigherOrderOperator):
        return node.target in _SIZE_ASSERTIONS
    return all(nodes.is_number(arg) for arg in node.all_input_nodes) and nodes.is_number(node)


def draws_random_numbers(node: Node) -> bool:
    if any(draws_random_numbers(n) for sub in nodes.subgraphs(node) for n in sub.graph.nodes):
        return True
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    # Attention and dropout carry the tag even when they drop nothing.
    arguments = nodes.named_arguments(node)
    if "dropout_p" in operators.argument_names(node.target):
        return bool(arguments.get("dropout_p"))
    return arguments.get("train") is not False and arguments.get("training") is not False


def runs_users_code(graph: Graph) -> bool:
    """Whether lowering a graph may call the user's functions, which can depend on anything."""
    return registry.has_external_rules() or any(
        ((rule := registry.rule_for(node.target)) is not None and rule.runs_users_code)
        or any(runs_users_code(inner.graph) for inner in nodes.subgraphs(node))
        for node in graph.nodes
    )


def runs_users_rule(node: Node) -> bool:
    rule = registry.rule_for(node.target)
    return rule is not None and (rule.external or rule.runs_users_code)


def random_ops(graph: Graph) -> list[Node]:
    return [*filter(draws_random_numbers, graph.nodes)]


def accepts_runtime_scalar(node: Node, scalar: Node) -> bool:
    """Whether the node's rule can take `scalar` as a value that is known only at run time."""
    rule = registry.rule_for(node.target)
    if rule is None or not rule.runtime:
        return False
    if not isinstance(node.target, operators.OpOverload):
        return rule.runtime == registry.ALL_SCALARS
    return all(
        rule.runtime == registry.ALL_SCALARS or name in rule.runtime
        for name, value in nodes.named_arguments(node).items()
        if value is scalar or (isinstance(value, list | tuple) and any(v is scalar for v in value))
    )


def _trial_expansion(node: Node) -> Graph:
    def hinted(arg: Node) -> Any:
        value = nodes.example(arg)
        if isinstance(value, torch.Tensor):
            return expansion.TensorSpec(tuple(map(symints.size_hint, value.shape)), value.dtype)
        return symints.size_hint(value)

    args, kwargs = expansion.plain_containers(torch.fx.map_arg((node.args, node.kwargs), hinted))
    return expansion.expand(node.target, args, kwargs)


_SIZE_QUERIES = {
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
    aten.sym_is_contiguous.default,
}
_SIZE_ASSERTIONS = {
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
