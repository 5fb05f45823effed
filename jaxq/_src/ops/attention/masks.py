"""Gives a mask of numbers the meaning that its writer had in mind."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def split_mask(mask: jax.Array, bias_dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """A mask of numbers -> which keys each query sees, and a bias for their logits.

    Flax's masks are 1 for a key that is seen and 0 for one that is not. PyTorch's are added to the
    logits, so there it is 0 that is seen. Both come as floats, and may be traced, so the values
    decide at run time: whole numbers, none negative and not all 0, are flags. Any others are added.
    """
    numbers = mask.astype(jnp.float32)
    are_flags = ((numbers >= 0) & (numbers == jnp.floor(numbers))).all() & (numbers > 0).any()
    # Added, such numbers would overflow, and make NaN of a row that has no others.
    hides = numbers <= float(jnp.finfo(bias_dtype).min) / 2  # type: ignore[no-untyped-call]
    seen = jnp.where(are_flags, numbers > 0, ~hides)
    return seen, jnp.where(are_flags | hides, 0, numbers).astype(bias_dtype)
