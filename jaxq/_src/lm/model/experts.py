"""A mixture of experts: each token goes through the few MLPs that a router scores highest."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq._src.lm.model.config import ACTIVATIONS, Config, Experts
from jaxq._src.lm.model.layout import Weights

RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # As `jax.lax.ragged_dot`.

_BLOCK_ROWS = 32


class _Routing(NamedTuple):
    """There is a row for each token and chosen expert, and rows are sorted by expert."""

    rows: jax.Array
    experts: jax.Array  # Of each row.
    sizes: jax.Array  # How many rows each expert has.
    weights: jax.Array  # [tokens, chosen]
    places: jax.Array | None  # Of the rows, in the order of `weights`. None if they are in it.


def mix_experts(config: Config, w: Weights, x: jax.Array, ragged_dot: RaggedDot) -> jax.Array:
    experts = config.experts
    assert experts is not None
    tokens = x.reshape(-1, config.width)
    logits = jnp.matmul(tokens, w["router"].T, preferred_element_type=jnp.float32)
    if "router_bias" in w:
        logits += w["router_bias"][None]
    routing = (_route_one if len(tokens) == 1 else _route)(experts, tokens, logits)

    def project(rows: jax.Array, role: str) -> jax.Array:
        y = ragged_dot(rows, w[role], routing.sizes)
        return y + w[f"{role}_bias"][routing.experts] if f"{role}_bias" in w else y

    if "experts_gate_up" not in w:
        gate, up = project(routing.rows, "experts_gate"), project(routing.rows, "experts_up")
    elif config.architecture.has_gpt_oss_experts:
        pairs = project(routing.rows, "experts_gate_up").reshape(-1, experts.width, 2)
        gate, up = pairs[..., 0], pairs[..., 1]
    else:
        gate, up = jnp.split(project(routing.rows, "experts_gate_up"), 2, axis=-1)
    if experts.swiglu is None:
        hidden = ACTIVATIONS[config.activation](gate) * up
    else:
        slope, limit = experts.swiglu
        gate = jnp.minimum(gate, limit)
        hidden = gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)
    rows = project(hidden, "experts_down")
    rows = rows if routing.places is None else rows[routing.places]
    by_token = rows.reshape(len(tokens), experts.chosen, -1) * routing.weights[..., None]
    return by_token.sum(axis=1).astype(x.dtype).reshape(x.shape)


def _route(experts: Experts, tokens: jax.Array, logits: jax.Array) -> _Routing:
    chosen = jax.lax.top_k(logits, experts.chosen)[1]
    scores = jnp.take_along_axis(logits, chosen, axis=1)
    weights = jnp.exp(scores - _log_total(experts, scores, logits))
    order = jnp.argsort(chosen.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    sizes = (chosen.reshape(-1, 1) == jnp.arange(experts.total)[None]).sum(axis=0)
    return _Routing(tokens[order // experts.chosen], chosen.ravel()[order], sizes, weights, places)


def _route_one(experts: Experts, token: jax.Array, logits: jax.Array) -> _Routing:
    """Counts in place of sorting, since a step for one token is bound by its launches."""
    own, others = logits.T, logits
    ids = jnp.arange(experts.total)
    is_earlier = ids[None] < ids[:, None]
    rank = ((others > own) | ((others == own) & is_earlier)).sum(axis=1)
    is_chosen = rank < experts.chosen
    row = (is_earlier & is_chosen[None]).sum(axis=1)
    in_row = is_chosen[None] & (row[None] == jnp.arange(experts.chosen)[:, None])
    scores = jnp.where(in_row, logits, 0).sum(axis=1)[None]
    weights = jnp.exp(scores - _log_total(experts, scores, logits))
    rows = jnp.broadcast_to(token, (experts.chosen, token.shape[1]))
    return _Routing(rows, in_row.argmax(axis=1), is_chosen.astype(jnp.int32), weights, None)


def _log_total(experts: Experts, scores: jax.Array, logits: jax.Array) -> jax.Array:
    if not experts.normalizes:
        total: jax.Array = jax.nn.logsumexp(logits, 1, keepdims=True)
        return total
    # Spelled out, the few terms join the kernel that uses them, and need none of their own.
    columns = jnp.split(scores, experts.chosen, axis=1)
    peak = functools.reduce(jnp.maximum, columns)
    return peak + jnp.log(sum(jnp.exp(column - peak) for column in columns))


def blockwise_ragged_dot(rows: jax.Array, stack: jax.Array, sizes: jax.Array) -> jax.Array:
    """For float experts, where `jax.lax.ragged_dot` multiplies every row by every one of them."""
    count, block = len(rows), min(len(rows), _BLOCK_ROWS)
    ends = jnp.minimum(jnp.cumsum(sizes), count)
    padded = jnp.pad(rows, ((0, block), (0, 0)))

    def multiply(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, result = state
        expert = (ends <= start).sum()
        # Rows past the expert's last are written too, and then again by the next expert.
        y = jax.lax.dynamic_slice_in_dim(padded, start, block) @ stack[expert]
        result = jax.lax.dynamic_update_slice_in_dim(result, y, start, axis=0)
        return jnp.minimum(start + block, ends[expert]), result

    state = jnp.zeros((), ends.dtype), jnp.zeros((len(padded), stack.shape[-1]), rows.dtype)
    return jax.lax.while_loop(lambda state: state[0] < ends[-1], multiply, state)[1][:count]
