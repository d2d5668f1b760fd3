"""Making attention read the slots of a shared KV cache in place, without copies."""

from typing import Any

import torch
from torch.fx import Graph

from dynamo_xla.compat import node_meta
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.slots import attend_to_slots, read_slots

aten = torch.ops.aten


def read_slots_in_place(graph: Graph) -> None:
    """Rewrite attention to keys and values that come straight from `read_slots`."""
    target = aten._scaled_dot_product_flash_attention_for_cpu.default
    for attention in graph.find_nodes(op="call_function", target=target):
        given = nodes.named_arguments(attention)
        keys, values = _undetached(given["key"]), _undetached(given["value"])
        used = [user for user in attention.users if user.users]
        if not keys.target == values.target == read_slots or given.get("is_causal"):
            continue
        if [user.args[1] for user in used] == [0]:
            caches, rest = (
                (keys.args[0], values.args[0]),
                (given.get("attn_mask"), given.get("scale")),
            )
            arguments = given["query"], *caches, *keys.args[1:3], *rest
            with graph.inserting_after(attention):
                result = graph.call_function(attend_to_slots, arguments)
            result.meta[node_meta.EXAMPLE] = nodes.example(used[0])
            used[0].replace_all_uses_with(result)
    reads = target, aten.detach.default, read_slots
    nodes.remove_unused(graph, lambda node: nodes.is_getitem(node) or node.target in reads)


def _undetached(node: Any) -> Any:
    return _undetached(node.args[0]) if node.target is aten.detach.default else node
