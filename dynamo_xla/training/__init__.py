"""`dynamo_xla.compile`: a module, a function or a whole training step as one graph."""
