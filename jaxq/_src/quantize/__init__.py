"""Rounding float weights to a format."""
