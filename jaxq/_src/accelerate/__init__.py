"""Packs a model's weights, whatever library it is written in."""
