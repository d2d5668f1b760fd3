"""Requests that take one pass through the model, gathered into batches."""
