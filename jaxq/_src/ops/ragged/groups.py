"""Which rows belong to which expert.

As in the kernels, a negative size counts as 0 and the groups are cut off at the last row.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.runtime.checks import as_array

_LARGEST = 2**31 - 1


def as_group_sizes(value: ArrayLike, experts: int) -> jax.Array:
    """A user's sizes as int32 [experts]. Wider types are clamped, so that they cannot wrap."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8:
        value = value.clip(0, _LARGEST).astype(np.int32)
    sizes = as_array(value, "group_sizes")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must have an integer dtype, got {sizes.dtype}")
    if sizes.shape != (experts,):
        raise ValueError(
            f"group_sizes has shape {sizes.shape}, but {experts} experts need {(experts,)}"
        )
    if sizes.dtype in (jnp.uint32, jnp.int64, jnp.uint64):
        sizes = sizes.clip(0, _LARGEST)
    return sizes.astype(jnp.int32)


def group_ends(sizes: jax.Array, rows: int) -> jax.Array:
    """The row after each group's last, for int32 sizes [..., E]."""
    last = sizes.ndim - 1
    sums = jax.lax.cumsum(sizes.clip(0, rows).astype(jnp.uint32), last)
    # A sum can wrap around only after an earlier one has reached `rows`.
    return jax.lax.cummax(jnp.minimum(sums, jnp.uint32(rows)), last).astype(jnp.int32)


def effective_sizes(sizes: jax.Array, rows: int) -> jax.Array:
    """How many rows each group really has."""
    return jnp.diff(group_ends(sizes, rows), prepend=0)


def experts_of_rows(sizes: jax.Array, rows: int) -> jax.Array:
    """int32 [rows], for sizes [E]. Rows after the last group get E."""
    indices = jnp.arange(rows, dtype=jnp.int32)
    return jnp.searchsorted(group_ends(sizes, rows), indices, "right", method="compare_all")
