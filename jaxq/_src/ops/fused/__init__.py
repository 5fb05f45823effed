"""Matmuls of one input, with a norm before and a gate, biases and a residual after, as one call."""
