"""Capturing a whole training step, optimizer included, as one graph."""
