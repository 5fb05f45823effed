"""A mixture of experts: each token goes through the few MLPs that a router scores highest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq._src.lm.model.config import ACTIVATIONS, Config, Experts
from jaxq._src.lm.model.layout import Weights
from jaxq._src.ops.experts.gating import Gating, split_sides
from jaxq._src.ops.experts.routing import mix
from jaxq._src.ops.ragged.groups import experts_of_rows

RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # As `jax.lax.ragged_dot`.
# (a layer's weights, tokens, their chosen experts, those experts' shares) -> the mixed results
RunExperts = Callable[[Weights, jax.Array, jax.Array, jax.Array], jax.Array]

_BLOCK_ROWS = 32


def mix_experts(config: Config, w: Weights, x: jax.Array, run: RunExperts | None) -> jax.Array:
    experts = config.experts
    assert experts is not None
    tokens = x.reshape(-1, config.width)
    logits = jnp.matmul(tokens, w["router"].T, preferred_element_type=jnp.float32)
    if "router_bias" in w:
        logits += w["router_bias"][None]
    chosen, scores = (_choose_for_one if len(tokens) == 1 else _choose)(experts, logits)
    shares = jnp.exp(scores - _log_total(experts, scores, logits))
    run = run or functools.partial(by_ragged_dots, config, jax.lax.ragged_dot)
    return run(w, tokens, chosen, shares).astype(x.dtype).reshape(x.shape)


def up_roles(w: Weights) -> tuple[str, ...]:
    return ("experts_gate_up",) if "experts_gate_up" in w else ("experts_gate", "experts_up")


def by_ragged_dots(
    config: Config, ragged_dot: RaggedDot, w: Weights, tokens: jax.Array, *routing: jax.Array
) -> jax.Array:
    """A `RunExperts`, once it has its first two arguments."""
    experts, interleaved = config.experts, config.architecture.has_gpt_oss_experts
    assert experts is not None

    def network(rows: jax.Array, sizes: jax.Array) -> jax.Array:
        def project(rows: jax.Array, role: str) -> jax.Array:
            y = ragged_dot(rows, w[role], sizes)
            bias = w.get(f"{role}_bias")
            return y if bias is None else y + bias[experts_of_rows(sizes, len(rows))]

        products = [project(rows, role) for role in up_roles(w)]
        if experts.swiglu is None:
            gate, up = split_sides(products, interleaved)
            return project(ACTIVATIONS[config.activation](gate) * up, "experts_down")
        return project(Gating("silu", experts.swiglu, interleaved)(products), "experts_down")

    return mix(network, experts.total, tokens, *routing)


def _choose(experts: Experts, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their scores, both [tokens, chosen]."""
    chosen = jax.lax.top_k(logits, experts.chosen)[1]
    return chosen, jnp.take_along_axis(logits, chosen, axis=1)


def _choose_for_one(experts: Experts, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Counts in place of sorting, since a step for one token is bound by its launches."""
    own, others = logits.T, logits
    ids = jnp.arange(experts.total)
    rank = ((others > own) | ((others == own) & (ids[None] < ids[:, None]))).sum(axis=1)
    has_rank = rank[None] == jnp.arange(experts.chosen)[:, None]
    return has_rank.argmax(axis=1)[None], jnp.where(has_rank, logits, 0).sum(axis=1)[None]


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
