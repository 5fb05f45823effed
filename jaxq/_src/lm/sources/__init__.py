"""Reads a model from a checkpoint, and writes one."""
