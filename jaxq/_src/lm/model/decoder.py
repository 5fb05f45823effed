"""The decoder, as anyone would write it for float weights. `accelerate` runs it on packed ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.lm.model.config import ACTIVATIONS, Config, Layer
from jaxq._src.lm.model.experts import RunExperts, mix_experts
from jaxq._src.lm.model.layout import Params, Weights, by_role
from jaxq._src.ops.cached.operands import rotate

# (q, k, v, *, scale, window, sinks) -> (the result, anything else)
Attend = Callable[..., tuple[jax.Array, Any]]


def embed(config: Config, outer: Weights, ids: jax.Array) -> jax.Array:
    x = jnp.take(outer["embedding"], ids, axis=0, mode="clip")
    return _scaled(x, config.embedding_scale)


def run_layer(
    config: Config,
    layer: Layer,
    w: Weights,
    x: jax.Array,
    attend: Attend,
    run_experts: RunExperts | None = None,
) -> tuple[jax.Array, Any]:
    """Maps [batch, tokens, width] to the same shape. Also gives the second result of `attend`."""
    norm = functools.partial(_norm, config, w)
    h = norm("attention_norm", x)
    q, k, v = (_linear(w, role, h).reshape(*x.shape[:2], -1, config.head_dim) for role in "qkv")
    options = {"scale": config.attention_scale, "window": layer.window, "sinks": w.get("sinks")}
    attended, state = attend(norm("q_norm", q), norm("k_norm", k), v, **options)
    y = _linear(w, "out", norm("attended_norm", attended.reshape(*x.shape[:2], -1)))
    x += _scaled(norm("attention_post_norm", y), config.residual_scale)

    h = norm("mlp_norm", x)
    if layer.has_experts:
        y = mix_experts(config, w, h, run_experts)
    else:
        hidden = ACTIVATIONS[config.activation](_linear(w, "gate", h)) * _linear(w, "up", h)
        y = _linear(w, "down", norm("hidden_norm", hidden))
    return x + _scaled(norm("mlp_post_norm", y), config.residual_scale), state


def to_logits(config: Config, outer: Weights, x: jax.Array) -> jax.Array:
    """In float32."""
    head = outer["embedding"].T if config.has_tied_head else outer["head"]
    logits = jnp.matmul(_norm(config, outer, "norm", x), head, preferred_element_type=jnp.float32)
    logits = _scaled(logits, config.logit_scale)
    cap = config.logit_cap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def forward(
    config: Config,
    params: Params,
    ids: jax.Array,
    attention: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """The logits of whole sequences, without a cache, so that it can be differentiated."""
    outer, layers = by_role(config, params)
    tables = [rope.tables(ids.shape[1]) for rope in config.ropes]
    x = embed(config, outer, ids)
    for layer, w in zip(config.layers, layers, strict=True):
        attend = functools.partial(_attend, attention or _causal_attention, tables[layer.rope])
        x, _ = run_layer(config, layer, w, x, attend)
    return to_logits(config, outer, x)


def _attend(
    attention: Callable[..., jax.Array],
    tables: tuple[np.ndarray, np.ndarray],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    **options: Any,
) -> tuple[jax.Array, None]:
    cos, sin = (jnp.asarray(table[None, :, None]) for table in tables)
    q, k = (rotate(x.astype(jnp.float32), cos, sin).astype(x.dtype) for x in (q, k))
    given = {name: value for name, value in options.items() if value is not None}
    return attention(q, k, v, **given), None


def _causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    window: int | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    batch, tokens, kv_heads, dim = k.shape
    grouped = q.reshape(batch, tokens, kv_heads, -1, dim)
    logits = scale * jnp.einsum("bthgd,bshd->bhgts", grouped, k, preferred_element_type=jnp.float32)
    behind = (jnp.arange(tokens)[:, None] - jnp.arange(tokens)[None])[None, None, None]
    logits = jnp.where((behind >= 0) & (behind < (window or tokens)), logits, -jnp.inf)
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks.reshape(1, kv_heads, -1, 1, 1))
    weights = jnp.exp(logits - total).astype(v.dtype)
    return jnp.einsum("bhgts,bshd->bthgd", weights, v).reshape(q.shape)


def _norm(config: Config, w: Weights, role: str, x: jax.Array) -> jax.Array:
    """An RMS norm, if the architecture has one in that role."""
    if role not in w:
        return x
    offset = config.architecture.gain_offset
    gain = w[role] + offset if offset else w[role]
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + config.epsilon)
    normed: jax.Array = (wide * jax.lax.broadcast_to_rank(gain, x.ndim)).astype(x.dtype)
    return normed


def _linear(w: Weights, role: str, x: jax.Array) -> jax.Array:
    y: jax.Array = x @ w[role]
    bias = w.get(f"{role}_bias")
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def _scaled(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else x * scale
