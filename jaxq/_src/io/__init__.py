"""Checkpoints: those of other programs, and jaxq's own."""
