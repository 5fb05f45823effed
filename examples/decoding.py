"""Text generation for the Llama example: a jitted prefill, then one jitted loop over tokens."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from llama import Cache, Llama, empty_cache


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    stop_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")
        if not self.temperature >= 0:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}")

    def choose(self, logits: Array, key: Array) -> Array:
        if self.temperature == 0:
            return jnp.argmax(logits, -1).astype(jnp.int32)
        return jax.random.categorical(key, logits / self.temperature).astype(jnp.int32)

    def is_stop(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.stop_tokens, jnp.int32))


class Generation(NamedTuple):
    tokens: Array  # [batch, max_new_tokens]; a row that stops early repeats its stop token
    length: Array  # how many columns are filled
    prompt_length: Array
    cache: Cache


def begin(first: Array, prompt_length: int, cache: Cache, sampling: Sampling) -> Generation:
    """A generation that holds only its `first` tokens [batch]."""
    tokens = jnp.zeros((len(first), sampling.max_new_tokens), jnp.int32).at[:, 0].set(first)
    return Generation(tokens, jnp.int32(1), jnp.int32(prompt_length), cache)


@partial(jax.jit, static_argnames="sampling")
def prefill(model: Llama, prompt: Array, sampling: Sampling, key: Array) -> Generation:
    """Reads `prompt` [batch, tokens] into a new cache, and chooses the first token."""
    batch, length = prompt.shape
    if length == 0:
        raise ValueError("the prompt has no tokens")
    cache = empty_cache(model.config, batch, length + sampling.max_new_tokens, model.dtype)
    hidden, cache = model.hidden_states(prompt, cache)
    first = sampling.choose(model.logits(hidden[:, -1]), jax.random.fold_in(key, 0))
    return begin(first, length, cache, sampling)


@partial(jax.jit, static_argnames="sampling", donate_argnames="generation")
def decode(model: Llama, generation: Generation, sampling: Sampling, key: Array) -> Generation:
    """Adds tokens until every row has stopped or is full. Reuses `generation`'s memory."""

    def unfinished(state: Generation) -> Array:
        stopped = sampling.is_stop(state.tokens[:, state.length - 1])
        return (state.length < sampling.max_new_tokens) & ~stopped.all()

    def step(state: Generation) -> Generation:
        last = state.tokens[:, state.length - 1]
        start = state.prompt_length + state.length - 1
        hidden, cache = model.hidden_states(last[:, None], state.cache, start)
        chosen = sampling.choose(model.logits(hidden[:, 0]), jax.random.fold_in(key, state.length))
        tokens = state.tokens.at[:, state.length].set(
            jnp.where(sampling.is_stop(last), last, chosen)
        )
        return state._replace(tokens=tokens, length=state.length + 1, cache=cache)

    return jax.lax.while_loop(unfinished, step, generation)
