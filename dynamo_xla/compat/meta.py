"""The keys under which Dynamo and AOTAutograd leave facts in `Node.meta`."""

#: The fake tensor or symbolic number that the node gave when it was traced.
EXAMPLE = "val"
STACK_TRACE = "stack_trace"
#: Present if the result has a size that only its data decides.
DATA_DEPENDENT_SIZES = "unbacked_bindings"
#: A `CheckpointPolicy`, on the ops of a checkpointed block.
CHECKPOINT_POLICY = "recompute"
CHECKPOINT_BLOCK = "ac_graph_id"
#: True on the ops that a traced `backward()` has made.
IN_BACKWARD = "autograd_backward"
