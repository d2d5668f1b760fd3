"""JAX functions in torch, and torch modules in JAX."""
