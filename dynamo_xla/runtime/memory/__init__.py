"""How tensors become XLA's arguments, and its results tensors: one strategy per kind of place."""
