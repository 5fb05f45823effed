"""Operations on packed weights: their JAX primitives and lowerings."""
