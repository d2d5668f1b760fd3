"""A `Source` in, an `Executable` out, and the caches of those. Knows nothing of tensors."""
