"""Random whole programs, in eager and on XLA. See docs/contributing.md."""
