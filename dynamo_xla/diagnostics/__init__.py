"""`explain`: every graph, break and fallback of one call."""
