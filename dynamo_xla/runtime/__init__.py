"""Executors, buffers, caches and metrics. Knows nothing of ATen ops."""
