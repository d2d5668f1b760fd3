"""An ATen graph in, a JAX function out. Knows nothing of Dynamo, buffers or executables."""

# These fill the op table.
from dynamo_xla.lowering import ops as ops
from dynamo_xla.lowering import targets as targets
