"""Layers and model conversion for Flax. Only the subfolders import it."""
