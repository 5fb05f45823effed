"""Runs the decoder over caches, for many prompts at once."""
