"""How far a function's results lie from the float model's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq._src.accelerate.leaves import is_float_array


class Loss(NamedTuple):
    """Both functions take float32 results, whose last axis belongs to one token."""

    between: Callable[[jax.Array, jax.Array], jax.Array]  # (found, exact) -> each token's loss
    # (exact, random signs) -> a vector whose covariance is the curvature of a token's loss
    probe: Callable[[jax.Array, jax.Array], jax.Array]
    most_results: int | None  # After a model's logits may come its caches.

    def results_of(self, output: Any) -> list[jax.Array]:
        arrays = [leaf for leaf in jax.tree.leaves(output) if is_float_array(leaf) and leaf.size]
        if not arrays:
            raise ValueError("the model returns no floats, so its loss cannot be measured")
        return [jnp.atleast_1d(array).astype(jnp.float32) for array in arrays[: self.most_results]]

    def mean(self, found: Sequence[jax.Array], exact: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack(
            [self.between(*pair).mean() for pair in zip(found, exact, strict=True)]
        ).sum()


def _squared_error(found: jax.Array, exact: jax.Array) -> jax.Array:
    return jnp.square(found - exact).mean(axis=-1)


def _divergence(logits: jax.Array, exact: jax.Array) -> jax.Array:
    if exact.shape[-1] == 1:  # One value is no distribution.
        return _squared_error(logits, exact)
    log_q, log_p = jax.nn.log_softmax(logits), jax.nn.log_softmax(exact)
    gaps = jnp.where(jnp.isneginf(log_p), 0, log_p - log_q)  # A mask may put -inf in both.
    return (jnp.exp(log_p) * gaps).sum(axis=-1)


def _probe_divergence(exact: jax.Array, signs: jax.Array) -> jax.Array:
    if exact.shape[-1] == 1:
        return signs
    p = jax.nn.softmax(exact)
    spread = jnp.sqrt(p) * signs
    return spread - p * spread.sum(axis=-1, keepdims=True)


_LOSSES = {
    "kl": Loss(_divergence, _probe_divergence, most_results=1),
    "mse": Loss(_squared_error, lambda _, signs: signs, most_results=None),
}


def get_loss(name: str) -> Loss:
    if not isinstance(name, str) or name not in _LOSSES:
        raise ValueError(f"loss must be 'kl', for logits, or 'mse'; got {name!r}")
    return _LOSSES[name]
