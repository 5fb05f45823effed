"""How much unseen inputs will differ from the samples, judged by leaving out one at a time.

Rounding against a Hessian pushes the errors into the directions that the samples leave quiet. With
few tokens, most of those are quiet by chance. Counting rows does not tell: they may be padding,
repeats, or too small to matter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

_KEPT = 2048  # Distinct tokens.
_NO_TOKEN = np.uint32(2**32 - 1)  # The hash of an empty place.
_PROBES = 32  # Random vectors, which estimate a trace.
_ROUNDS = 3
_LEAST = 1e-6  # Keeps divisors from zero.
_CAUTION = 4  # The damping, in units of the energy that the samples miss.


class Tokens(NamedTuple):
    """A fair sample of a layer's distinct inputs: those with the least hashes, in that order."""

    rows: jax.Array  # float32 [_KEPT, K]
    hashes: jax.Array
    copies: jax.Array  # How often each was seen.
    total: jax.Array  # Of all rows that are not zero.


def no_tokens(k: int) -> Tokens:
    rows, hashes = np.zeros((_KEPT, k), np.float32), np.full(_KEPT, _NO_TOKEN)
    return Tokens(*jax.device_put((rows, hashes, rows[:, 0], rows[0, 0])))


@jax.jit
def add_tokens(tokens: Tokens, rows: jax.Array) -> Tokens:
    is_token = rows.any(axis=1)
    hashes = jnp.where(is_token, _hash(rows), _NO_TOKEN)
    hashes, first, places = jnp.unique(
        jnp.concatenate([tokens.hashes, hashes]),
        return_index=True,
        return_inverse=True,
        size=_KEPT,
        fill_value=_NO_TOKEN,
    )
    copies = jax.ops.segment_sum(jnp.concatenate([tokens.copies, is_token]), places, _KEPT)
    rows = jnp.concatenate([tokens.rows, rows])[first]
    return Tokens(rows, hashes, copies, tokens.total + is_token.sum())


def damping_for_novelty(hessian: jax.Array, tokens: Tokens, unit: jax.Array) -> jax.Array:
    """What to add to the diagonal of a Hessian that was divided by `unit`, its median energy."""
    k, rows = len(hessian), tokens.rows.T / jnp.sqrt(unit)
    # Repeating all the data must change nothing, but a token that recurs more than others is known.
    usual = jnp.nanmedian(jnp.where(tokens.copies > 0, tokens.copies, jnp.nan))
    weights = jnp.minimum(tokens.copies, usual) * (float(_NO_TOKEN) / tokens.hashes[-1])
    probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (k, _PROBES))

    def refine(_: int, damping: jax.Array) -> jax.Array:
        """A direction is quiet if it has less energy than the damping so far."""
        factor = jnp.linalg.cholesky(hessian + jnp.diag(damping), symmetrize_input=False), True
        root = jnp.sqrt(damping)[:, None]
        both = cho_solve(factor, jnp.hstack([rows, root * probes]))
        solved, probed = both[:, :_KEPT], both[:, _KEPT:]
        share_of_quiet = jnp.square(root * probed).mean()
        # A token's part in those directions would be larger if it had not been among the samples.
        quiet_parts = damping[:, None] * solved
        leverage = tokens.copies * (rows * solved).sum(axis=0)
        growth = jnp.maximum(1 - leverage, _LEAST) ** -2 - 1
        missed = jnp.square(quiet_parts) @ (weights * growth) / share_of_quiet
        # An input that missed little in a few tokens may miss as much as any other.
        return jnp.maximum(_CAUTION * (missed + missed.mean()) / 2, _LEAST)

    damping: jax.Array = jax.lax.fori_loop(0, _ROUNDS, refine, (hessian.diagonal() + 1) / 2)
    return damping


def _hash(rows: jax.Array) -> jax.Array:
    """Integer sums are exact in any order, so equal rows always agree."""
    factors = np.random.default_rng(0).integers(2**32, size=(1, rows.shape[1]), dtype=np.uint32) | 1
    bits = rows.view(jnp.uint32)
    mixed = (bits ^ (bits >> 16)) * factors
    return ((mixed ^ (mixed >> 15)) * factors).sum(axis=1, dtype=jnp.uint32)
