"""Unwrapping ops whose only side effect is an error. The failure code already orders those."""

from torch.fx import Graph

from dynamo_xla.compat import node_meta, operators
from dynamo_xla.lowering import registry


def unwrap_checks(graph: Graph) -> None:
    for node in list(graph.find_nodes(op="call_function", target=operators.with_effects)):
        token, op, *args = node.args
        rule = registry.rule_for(op)
        if rule is None or rule.external or any(user.args[1] and user.users for user in node.users):
            continue
        for user in list(node.users):
            user.replace_all_uses_with(token)
            graph.erase_node(user)
        with graph.inserting_before(node):
            graph.call_function(op, tuple(args), node.kwargs).meta = node.meta | {
                node_meta.EXAMPLE: None
            }
        graph.erase_node(node)
