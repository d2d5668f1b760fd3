"""An ATen graph in, a JAX function out. Knows nothing of Dynamo, buffers or executables."""

import sys

try:
    # These fill the op table.
    from dynamo_xla.lowering import ops as ops
    from dynamo_xla.lowering import targets as targets
except BaseException:
    # The table goes with its modules, so the next import starts afresh and shows the same cause.
    for _name in [name for name in sys.modules if name.startswith(f"{__name__}.")]:
        del sys.modules[_name]
    raise
