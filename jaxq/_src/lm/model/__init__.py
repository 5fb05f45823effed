"""One decoder in plain JAX, and the settings that make it each architecture."""
