"""Rewrites for speed and exactness. They match patterns of ops, never a model."""
