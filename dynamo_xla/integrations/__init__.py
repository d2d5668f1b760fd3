"""All that knows the names of other libraries."""
