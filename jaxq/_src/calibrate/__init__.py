"""Quantization that is fitted to sample inputs. docs/calibration.md explains the method."""
