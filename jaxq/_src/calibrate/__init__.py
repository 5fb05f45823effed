"""Quantization that is fitted to sample inputs. docs/tuning.md explains the method."""
