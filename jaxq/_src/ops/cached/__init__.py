"""Attention over a cache of keys and values, which it appends to."""
