"""Chooses each row's next token from its logits."""

import dataclasses
import math
import numbers
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.ops.cached.cache import check_count

NOT_FINITE = -1  # The token of a row whose logits are NaN or infinite.


class Sampler(NamedTuple):
    """Its values are traced, so other ones compile nothing. None leaves a stage out."""

    repetition_penalty: Any = None
    temperature: Any = None  # None is greedy.
    seed: Any = None  # uint32 [2]
    top: Any = None  # (k, p)
    min_p: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """What the sampler knows of each row."""

    tokens: Any  # The last one chosen.
    prompts: Any  # The prompt's index. With the step, it decides the random numbers.
    steps: Any
    seen: Any  # bool [rows, vocabulary], if there is a repetition penalty.


def make_sampler(
    temperature: float,
    top_k: int | None,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
    seed: int | None,
) -> Sampler:
    temperature = _number(temperature, "temperature", 0, math.inf)
    top_p, min_p = _number(top_p, "top_p", 0, 1), _number(min_p, "min_p", 0, 1)
    penalty = _number(repetition_penalty, "repetition_penalty", 1e-6, math.inf)
    top_k = 0 if top_k is None else min(check_count(top_k, "top_k", least=0), 2**31 - 1)
    seed = secrets.randbits(64) if seed is None else check_count(seed, "seed", least=-(2**63))
    sampler = Sampler(None if penalty == 1 else np.float32(penalty))
    if temperature < np.finfo(np.float32).tiny:
        return sampler
    return sampler._replace(
        temperature=np.float32(temperature),
        seed=np.array(divmod(seed % 2**64, 2**32), np.uint32),
        top=(np.int32(top_k), np.float32(top_p)) if top_k or top_p < 1 else None,
        min_p=np.float32(min_p) if min_p else None,
    )


def new_rows(
    sampler: Sampler, vocabulary: int, prompts: Sequence[Sequence[int]], first: int
) -> Rows:
    """On the host. `first` is the index of the first prompt."""
    seen = None
    if sampler.repetition_penalty is not None:
        seen = np.zeros((len(prompts), vocabulary), bool)
        for row, prompt in zip(seen, prompts, strict=True):
            row[list(prompt)] = True
    zeros = np.zeros(len(prompts), np.int32)
    return Rows(zeros, np.arange(first, first + len(prompts), dtype=np.int32), zeros.copy(), seen)


def sample(sampler: Sampler, rows: Rows, logits: jax.Array) -> Rows:
    """From logits [rows, vocabulary]. The stages come in transformers' order."""
    if (penalty := sampler.repetition_penalty) is not None:
        penalized = jnp.where(logits > 0, logits / penalty, logits * penalty)
        logits = jnp.where(rows.seen, penalized, logits)
    tokens, peak = jax.lax.platform_dependent(logits, cpu=_best_in_two_passes, default=_best)
    if sampler.temperature is not None:
        key = jax.random.wrap_key_data(sampler.seed, impl="threefry2x32")

        def draw(prompt: jax.Array, step: jax.Array, row: jax.Array) -> jax.Array:
            own = jax.random.fold_in(jax.random.fold_in(key, prompt), step)
            return jax.random.categorical(own, row).astype(jnp.int32)

        likely = _likely(sampler, (logits - peak) / sampler.temperature)
        tokens = jax.vmap(draw)(rows.prompts, rows.steps, likely)
    seen = rows.seen
    if seen is not None:
        seen |= tokens[:, None] == jnp.arange(logits.shape[1])[None]
    tokens = jnp.where(jnp.isfinite(peak[:, 0]), tokens, NOT_FINITE)
    return Rows(tokens, rows.prompts, rows.steps + 1, seen)


def _best(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's likeliest token, and its logit as [rows, 1]. NaN counts as the largest."""
    best = logits.argmax(axis=1).astype(jnp.int32)
    return best, jnp.take_along_axis(logits, best[:, None], axis=1)


def _best_in_two_passes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """On a CPU, XLA's argmax takes one element at a time."""
    peak, count = logits.max(axis=1, keepdims=True), logits.shape[1]
    return jnp.where(logits == peak, jnp.arange(count, dtype=jnp.int32)[None], count).min(1), peak


def _likely(sampler: Sampler, logits: jax.Array) -> jax.Array:
    """Takes logits whose largest is 0, and gives -inf for the tokens that are ruled out."""
    least: Any = -jnp.inf if sampler.min_p is None else jnp.log(sampler.min_p)
    if sampler.top is not None:
        k, p = sampler.top
        ranked = -jnp.sort(-logits, axis=1, stable=False)
        is_kept = (k == 0) | (jnp.arange(logits.shape[1])[None] < k)
        weights = jnp.where(is_kept, jnp.exp(ranked), 0)
        before = jnp.cumsum(weights, axis=1) - weights
        is_kept &= (p == 1) | (before < p * weights.sum(axis=1, keepdims=True))
        least = jnp.maximum(least, jnp.where(is_kept, ranked, 0).min(axis=1, keepdims=True))
    return jnp.where(logits >= least, logits, -jnp.inf)


def _number(value: Any, name: str, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return float(value)
