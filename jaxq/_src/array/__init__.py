"""QArray, and its codes and shards."""
