"""Cutting an ATen graph into XLA segments and eager ops, and running the pieces."""
