"""The compiled programs. Models with equal settings share them, and so do a model's layers.

A program for one layer compiles in a fraction of the time that one for the whole model takes.
Only the steps of decoding are compiled whole, where dispatching each layer would take much of the
time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxq._src.accelerate.running import accelerate
from jaxq._src.lm.generation.experts import fastest_experts
from jaxq._src.lm.generation.sampling import Rows, Sampler, sample
from jaxq._src.lm.model import decoder
from jaxq._src.lm.model.config import Config, Layer
from jaxq._src.lm.model.layout import Weights
from jaxq._src.lm.model.placement import cache_sharding
from jaxq._src.ops.cached.api import cached_attention
from jaxq._src.ops.cached.cache import KVCache
from jaxq._src.ops.cached.operands import Rotary


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that a program depends on, apart from its arguments' types."""

    config: Config
    mesh: Mesh | None


class Arrays(NamedTuple):
    outer: Weights
    layers: list[Weights]
    tables: list[Rotary]  # For each of the Config's ropes.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["tree"])
@dataclasses.dataclass(frozen=True)
class Flat:
    """Arrays that are flattened once. Doing that at each call takes milliseconds."""

    leaves: list[jax.Array]
    tree: Any


@jax.jit(static_argnums=0)
def embed(setup: Setup, outer: Weights, ids: jax.Array) -> jax.Array:
    """[rows, tokens], or [rows] for one token each -> [rows, tokens, width]."""
    x = accelerate(decoder.embed)(setup.config, outer, ids.reshape(len(ids), -1))
    return _by_rows(setup, x)


def run_layers(
    setup: Setup, arrays: Arrays, x: jax.Array, caches: list[KVCache], lengths: Any
) -> tuple[jax.Array, list[KVCache]]:
    """Consumes `caches`."""
    updated = []
    for index, cache in enumerate(caches):
        x, new = run_layer(setup, arrays, index, x, cache, lengths)
        updated.append(new)
    return x, updated


def run_layer(
    setup: Setup, arrays: Arrays, index: int, x: jax.Array, cache: KVCache, lengths: Any
) -> tuple[jax.Array, KVCache]:
    layer, w = setup.config.layers[index], arrays.layers[index]
    x, cache = _run_layer(setup, layer, w, x, cache, lengths, arrays.tables[layer.rope])
    return x, cache


@jax.jit(static_argnums=(0, 1), donate_argnames="cache")
def _run_layer(
    setup: Setup,
    layer: Layer,
    w: Weights,
    x: jax.Array,
    cache: KVCache,
    lengths: jax.Array,
    rotary: Rotary,
) -> tuple[jax.Array, KVCache]:
    attend = functools.partial(cached_attention, cache=cache, lengths=lengths, rotary=rotary)
    run_experts = fastest_experts(setup.config, w, setup.mesh) if layer.has_experts else None
    x, cache = accelerate(decoder.run_layer)(setup.config, layer, w, x, attend, run_experts)
    return _by_rows(setup, x), _as_made(setup, cache)


@jax.jit(static_argnums=0)
def to_logits(setup: Setup, outer: Weights, x: jax.Array) -> jax.Array:
    logits: jax.Array = _whole(setup, accelerate(decoder.to_logits)(setup.config, outer, x))
    return logits


@jax.jit
def take_token(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, index, 1, axis=1)


@jax.jit(static_argnums=0)
def choose(setup: Setup, outer: Weights, x: jax.Array, sampler: Sampler, rows: Rows) -> Rows:
    chosen: Rows = _whole(setup, sample(sampler, rows, to_logits(setup, outer, x)[:, 0]))
    return chosen


def step(
    setup: Setup, arrays: Arrays, sampler: Sampler, active: Any, rows: Rows, caches: list[KVCache]
) -> tuple[Rows, list[KVCache], jax.Array]:
    """One more token for each row. Where `active` is 0, the row's cache is not read."""
    x, caches = run_layers(setup, arrays, embed(setup, arrays.outer, rows.tokens), caches, active)
    rows = choose(setup, arrays.outer, x, sampler, rows)
    return rows, caches, rows.tokens


@jax.jit(static_argnums=(0, 1), donate_argnames="caches")
def steps(
    count: int,
    setup: Setup,
    flat: Flat,
    sampler: Sampler,
    active: jax.Array,
    rows: Rows,
    caches: list[KVCache],
) -> tuple[Rows, list[KVCache], jax.Array]:
    """`step`, that many times. The count is fixed, so the device never waits for a condition."""
    arrays: Arrays = flat.tree.unflatten(flat.leaves)

    def one(state: Any, _: None) -> Any:
        rows, caches, tokens = step(setup, arrays, sampler, active, *state)
        return (rows, caches), tokens

    (rows, caches), tokens = jax.lax.scan(one, (rows, caches), length=count)
    return _whole(setup, rows), _as_made(setup, caches), _whole(setup, tokens)


@jax.jit(static_argnums=0, donate_argnames="cache")
def insert_cache(setup: Setup, cache: KVCache, one: KVCache, row: jax.Array) -> KVCache:
    inserted: KVCache = _as_made(setup, _insert(cache, one, row))
    return inserted


@jax.jit(static_argnums=0)
def insert_row(setup: Setup, rows: Rows, one: Rows, row: jax.Array) -> Rows:
    inserted: Rows = _whole(setup, _insert(rows, one, row))
    return inserted


@jax.jit(static_argnums=0, donate_argnames="cache")
def roll_back(setup: Setup, cache: KVCache, length: jax.Array) -> KVCache:
    shorter: KVCache = _as_made(setup, cache.replace(lengths=length))
    return shorter


@jax.jit(static_argnums=(0, 1, 2, 3))
def empty_cache(setup: Setup, rows: int, capacity: int, format: str) -> KVCache:
    config = setup.config
    cache = KVCache.empty(rows, capacity, config.kv_heads, config.head_dim, format)
    placed: KVCache = _as_made(setup, cache)
    return placed


def _insert(tree: Any, one: Any, row: jax.Array) -> Any:
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
    return jax.tree.map(put, tree, one)


# On a mesh each result is pinned, so that the next program meets the shardings it was compiled for.


def _pinned(setup: Setup, array: jax.Array, *spec: Any) -> jax.Array:
    if setup.mesh is not None:
        array = jax.lax.with_sharding_constraint(array, NamedSharding(setup.mesh, jax.P(*spec)))
    return array


def _whole(setup: Setup, tree: Any) -> Any:
    return jax.tree.map(functools.partial(_pinned, setup), tree)


def _by_rows(setup: Setup, x: jax.Array) -> jax.Array:
    sharding = cache_sharding(setup.mesh, len(x), 1)
    return x if sharding is None else _pinned(setup, x, sharding.spec[0])


def _as_made(setup: Setup, caches: Any) -> Any:
    def pin(leaf: jax.Array) -> jax.Array:
        sharding = cache_sharding(setup.mesh, len(leaf), setup.config.kv_heads)
        return leaf if sharding is None else _pinned(setup, leaf, *sharding.spec[: leaf.ndim])

    return jax.tree.map(pin, caches)
