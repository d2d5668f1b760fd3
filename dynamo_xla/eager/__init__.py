"""Op-by-op mode: each op outside a compiled function is one cached XLA execution."""
