"""A whole layer of experts as one operation."""
