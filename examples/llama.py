"""A plain Flax NNX Llama. It knows nothing about quantization.

At batch 1 a GPU launch costs as much as a small matmul, so projections that share an input are
fused, and keys and values share one cache that a single update writes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from llama_config import Config

AttentionFn = Callable[..., Array]  # called as jax.nn.dot_product_attention is
Cache = list[Array]  # per layer: [2 (keys, values), batch, kv_heads, capacity, head_dim]


class Positions(NamedTuple):
    """Where the tokens lie in their sequence. Made once per step, for all layers."""

    start: Array | None  # None: they open the sequence, so there is no cache to read
    cos: Array  # [tokens, 1, 1, head_dim / 2]
    sin: Array  # [tokens, 1, 2, head_dim / 2], negated for the first half of a head


def rotary_frequencies(config: Config) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * np.pi)
        band = [scaling.low_freq_factor, scaling.high_freq_factor]
        frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
    return frequencies.astype(np.float32)


def make_positions(config: Config, tokens: int, start: Array | None = None) -> Positions:
    index = jnp.arange(tokens) + (0 if start is None else start)
    angles = jnp.outer(index.astype(jnp.float32), rotary_frequencies(config))[:, None, None]
    signs = np.array([-1, 1], np.float32).reshape(1, 1, 2, 1)
    # The barrier keeps XLA from recomputing the tables inside every layer's kernels.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles) * signs))
    return Positions(start, cos, sin)


def rotate(heads: Array, positions: Positions) -> Array:
    """Applies rotary embeddings to [batch, tokens, heads, head_dim]."""
    halves = heads.reshape(*heads.shape[:-1], 2, -1).astype(jnp.float32)
    rotated = halves * positions.cos[None] + jnp.flip(halves, -2) * positions.sin[None]
    return rotated.reshape(heads.shape).astype(heads.dtype)


def attend_to_cache(queries: Array, cache: Array, start: Array) -> Array:
    """Causal attention for a few queries [batch, tokens, heads, head_dim] from `start` on.

    The products are sums of broadcasts: XLA fuses the cache's slices and casts into those, where
    a library matmul would need copies.
    """
    batch, tokens, _, head_dim = queries.shape
    _, _, kv_heads, capacity, _ = cache.shape
    # Axes from here on: batch, token, key-value head, query in its group, slot, feature.
    grouped = queries.reshape(batch, tokens, kv_heads, -1, 1, head_dim).astype(jnp.float32)
    keys, values = (half[:, None, :, None].astype(jnp.float32) for half in (cache[0], cache[1]))
    scores = (grouped * keys).sum(-1) * head_dim**-0.5
    visible = jnp.arange(capacity)[None] <= start + jnp.arange(tokens)[:, None]
    weights = jax.nn.softmax(jnp.where(visible[None, :, None, None], scores, -jnp.inf))
    return (weights[..., None] * values).sum(-2).reshape(queries.shape).astype(queries.dtype)


class Layer(nnx.Module):
    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        attention_fn: AttentionFn = jax.nn.dot_product_attention,
    ) -> None:
        linear = partial(nnx.Linear, use_bias=False, param_dtype=dtype, rngs=rngs)
        norm = partial(nnx.RMSNorm, epsilon=config.norm_epsilon, param_dtype=dtype, rngs=rngs)
        self.config = config
        self.attention_fn = attention_fn
        self.attention_norm = norm(config.width)
        self.qkv = linear(config.width, (config.heads + 2 * config.kv_heads) * config.head_dim)
        self.out = linear(config.heads * config.head_dim, config.width)
        self.mlp_norm = norm(config.width)
        self.gate_up = linear(config.width, 2 * config.mlp_width)
        self.down = linear(config.mlp_width, config.width)

    def __call__(
        self, x: Array, positions: Positions, cache: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Maps [batch, tokens, width] to the same shape; also returns the updated cache."""
        attended, cache = self._attend(self.attention_norm(x), positions, cache)
        x = x + self.out(attended)
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), cache

    def _attend(
        self, x: Array, positions: Positions, cache: Array | None
    ) -> tuple[Array, Array | None]:
        batch, tokens, _ = x.shape
        heads = self.qkv(x).reshape(batch, tokens, -1, self.config.head_dim)
        first_value = self.config.heads + self.config.kv_heads
        queries_and_keys, values = jnp.split(heads, [first_value], axis=2)
        queries, keys = jnp.split(rotate(queries_and_keys, positions), [self.config.heads], axis=2)

        start = positions.start
        if cache is not None:
            entries = jnp.stack([keys, values]).swapaxes(2, 3)
            slot = 0 if start is None else start
            cache = jax.lax.dynamic_update_slice_in_dim(
                cache, entries, slot, axis=3, allow_negative_indices=False
            )
        if start is None:
            attended = self.attention_fn(queries, keys, values, is_causal=True)
        elif cache is None:
            raise ValueError("continuing a sequence from `start` needs its cache")
        else:
            attended = attend_to_cache(queries, cache, start)
        return attended.reshape(batch, tokens, -1), cache


class Llama(nnx.Module):
    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        attention_fn: AttentionFn = jax.nn.dot_product_attention,
    ) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.embed = nnx.Embed(config.vocab_size, config.width, param_dtype=dtype, rngs=rngs)
        self.layers = nnx.List(
            Layer(config, dtype=dtype, rngs=rngs, attention_fn=attention_fn)
            for _ in range(config.layers)
        )
        self.norm = nnx.RMSNorm(
            config.width, epsilon=config.norm_epsilon, param_dtype=dtype, rngs=rngs
        )
        if not config.tied_head:
            self.lm_head = nnx.Linear(
                config.width, config.vocab_size, use_bias=False, param_dtype=dtype, rngs=rngs
            )

    def __call__(self, tokens: Array) -> Array:
        """Maps whole sequences [batch, tokens] to logits [batch, tokens, vocab_size]."""
        return self.logits(self.hidden_states(tokens)[0])

    def hidden_states(
        self, tokens: Array, cache: Cache | None = None, start: Array | None = None
    ) -> tuple[Array, Cache]:
        """Runs the layers on tokens that open a sequence, or continue the cached one at `start`."""
        positions = make_positions(self.config, tokens.shape[1], start)
        x = self.embed(tokens)
        updated = []
        for index, layer in enumerate(self.layers):
            x, layer_cache = layer(x, positions, cache[index] if cache else None)
            if layer_cache is not None:
                updated.append(layer_cache)
        return x, updated

    def logits(self, hidden: Array) -> Array:
        head = self.embed.attend if self.config.tied_head else self.lm_head
        return head(self.norm(hidden)).astype(jnp.float32)


def empty_cache(config: Config, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
    shape = (2, batch, config.kv_heads, capacity, config.head_dim)
    return [jnp.zeros(shape, dtype) for _ in range(config.layers)]


def build_llama(
    config: Config,
    weight: Callable[[str, tuple[int, ...]], Array],
    dtype: DTypeLike,
    attention_fn: AttentionFn = jax.nn.dot_product_attention,
) -> Llama:
    """Makes a model from `weight(path, shape)`, with paths such as "layers/0/qkv/kernel"."""
    model = nnx.eval_shape(
        lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0), attention_fn=attention_fn)
    )
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            node.set_value(weight("/".join(map(str, path)), node.shape).astype(dtype))
    return model
