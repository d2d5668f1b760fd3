"""The keys under which Dynamo and AOTAutograd leave facts in `Node.meta`."""

import torch
from torch.fx import Node

#: The fake tensor or symbolic number that the node gave when it was traced.
EXAMPLE = "val"
#: The same, in a graph of Dynamo's.
DYNAMO_EXAMPLE = "example_value"
STACK_TRACE = "stack_trace"
#: Present if the result has a size that only its data decides.
DATA_DEPENDENT_SIZES = "unbacked_bindings"
#: A `CheckpointPolicy`, on the ops of a checkpointed block.
CHECKPOINT_POLICY = "recompute"
CHECKPOINT_BLOCK = "ac_graph_id"


def in_backward(node: Node) -> bool:
    """Whether a traced `backward()` has made this op. Older torch only names the call behind it."""
    calls = node.meta.get("source_fn_stack") or ()
    return bool(node.meta.get("autograd_backward")) or any(
        function is torch.autograd.grad for _, function in calls
    )


def is_of_the_backward_graph(node: Node) -> bool:
    """Whether autograd made this node of a joint graph while it computed the gradients."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
