"""Quantization that is fitted to sample inputs. docs/accuracy.md explains the method."""
