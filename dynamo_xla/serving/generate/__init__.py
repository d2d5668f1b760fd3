"""Text generation with continuous batching, at a few fixed shapes."""
