"""The quantized matmul."""
