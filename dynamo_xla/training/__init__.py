"""Capturing a whole training step, optimizer included, as one graph."""

from dynamo_xla.training import fused_adam

__all__ = ["fused_adam"]
