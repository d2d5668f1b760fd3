"""Making attention read the slots of a shared KV cache in place, without copies."""

from typing import Any

import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import node_meta
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops.slots import attend_to_slots

aten = torch.ops.aten
_SAME_BITS = aten.view.dtype, aten.detach.default


def read_slots_in_place(graph: Graph, slots: Node, ends: Node) -> None:
    """Rewrite attention to `cache.index_select(0, slots)`, whose mask hides all from `ends` on."""

    def cache_behind(node: Any) -> Node | None:
        while node.target in _SAME_BITS:
            node = node.args[0]
        is_read = node.target is aten.index_select.default and node.args[1:] == (0, slots)
        return node.args[0] if is_read else None

    target = aten._scaled_dot_product_flash_attention_for_cpu.default
    for attention in graph.find_nodes(op="call_function", target=target):
        given = nodes.named_arguments(attention)
        keys, values = cache_behind(given["key"]), cache_behind(given["value"])
        used = [user for user in attention.users if user.users]
        if not (keys and values and given.get("attn_mask")) or given.get("is_causal"):
            continue
        if [user.args[1] for user in used] == [0]:
            arguments = keys, values, slots, ends, given["attn_mask"], given.get("scale")
            with graph.inserting_after(attention):
                result = graph.call_function(attend_to_slots, (given["query"], *arguments))
            result.meta[node_meta.EXAMPLE] = nodes.example(used[0])
            used[0].replace_all_uses_with(result)
    reads = target, *_SAME_BITS, aten.index_select.default
    nodes.remove_unused(graph, lambda node: nodes.is_getitem(node) or node.target in reads)
