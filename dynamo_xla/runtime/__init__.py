"""Launching: an `Executable` and tensors in, tensors out. Knows nothing of ATen ops."""
