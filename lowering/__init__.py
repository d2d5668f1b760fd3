"""An ATen graph in, a JAX function out. Knows nothing of Dynamo, buffers or executables."""

from dynamo_xla.lowering import ops as ops  # fills the op table
