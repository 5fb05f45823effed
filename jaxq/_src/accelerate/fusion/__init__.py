"""Finds the matmuls of a jaxpr that can be one launch with their neighbours."""
