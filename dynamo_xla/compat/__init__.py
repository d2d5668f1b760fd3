"""Every use of a private torch or jax name, and nothing else."""
