"""What `torch.compile(backend="xla")` finds through the package's entry point."""

from dynamo_xla.diagnostics import debug_log  # noqa: F401  # it listens from its import on
from dynamo_xla.frontend.entry import xla_backend

__all__ = ["xla_backend"]
