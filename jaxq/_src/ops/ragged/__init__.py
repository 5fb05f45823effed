"""The grouped matmul for mixtures of experts."""
