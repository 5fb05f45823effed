"""`cached_attention` in loops, under vmap, on meshes, and as it is lowered for CUDA."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from cached_cases import FORMATS, check_results, filled_cache, new_tokens, rotary_tables
from jaxq._src.runtime import native
from meshes import EXPLICIT, assert_sharded, in_both_modes, make_mesh, place, run
from oracle import BF16, normal


def abstract_call(format, tokens=1, dim=64, capacity=16384):
    cache = jax.eval_shape(lambda: jaxq.KVCache.empty(2, capacity, 2, dim, format))
    return cache, *(jax.ShapeDtypeStruct((2, tokens, heads, dim), BF16) for heads in (6, 2, 2))


def in_scan(cache, *new):
    return jax.lax.scan(lambda cache, _: jaxq.cached_attention(*new, cache)[::-1], cache, length=3)


def in_while(cache, q, k, v):
    def step(carry):
        return jaxq.cached_attention(carry[0], k, v, carry[1], window=100)

    return jax.lax.while_loop(lambda carry: carry[1].lengths[0] < 5, step, (q, cache))


def twice(cache, q, k, v):
    q, cache = jaxq.cached_attention(q, k, v, cache)
    return jaxq.cached_attention(q, k, v, cache)


@pytest.mark.parametrize(
    ("format", "steps"),
    list(zip(FORMATS, [in_scan, twice, in_while, in_scan, in_while], strict=True)),
)
def test_no_step_copies_the_cache(format, steps):
    cache, *new = abstract_call(format)
    memory = jax.jit(steps, donate_argnums=0).lower(cache, *new).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < cache.keys.size // 2


@pytest.mark.parametrize("maps_sinks", [False, True])
def test_vmap(rng, maps_sinks):
    caches = [filled_cache(rng, lengths, 32, 2, 64, "int8") for lengths in ([3, 0], [20, 9])]
    q, k, v = new_tokens(rng, caches[0], 2, 2)
    queries, sinks = np.stack([q, -q], axis=2), normal(rng, (2, 4))
    attend = functools.partial(jaxq.cached_attention, rotary=rotary_tables(32, 64))
    mapped = jax.vmap(
        lambda q, cache, sinks: attend(q, k, v, cache, sinks=sinks),
        (2, 0, 0 if maps_sinks else None),
    )
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *caches)
    results = jax.device_get(jax.jit(mapped)(queries, stack, sinks if maps_sinks else sinks[0]))
    for i, cache in enumerate(caches):
        result, after = jax.tree.map(lambda x, i=i: x[i], results)
        options = {"sinks": sinks[i * maps_sinks], **attend.keywords}
        check_results(result, after, (queries[:, :, i], k, v), cache, **options)


@pytest.mark.parametrize("carried", [False, True])
def test_a_scan_over_a_stack_of_caches(rng, carried):
    caches = [filled_cache(rng, lengths, 32, 2, 64, "fp8") for lengths in ([3, 0], [20, 9])]
    new = new_tokens(rng, caches[0], 2, 2)

    def in_place(stack, i):
        result, cache = jaxq.cached_attention(*new, jax.tree.map(lambda x: x[i], stack))
        return jax.tree.map(lambda x, one: x.at[i].set(one), stack, cache), result

    def layers(stack):
        if carried:
            return jax.lax.scan(in_place, stack, jnp.arange(2))[::-1]
        return jax.lax.scan(lambda _, cache: (_, jaxq.cached_attention(*new, cache)), 0, stack)[1]

    results = jax.device_get(jax.jit(layers)(jax.tree.map(lambda *x: np.stack(x), *caches)))
    for i, cache in enumerate(caches):
        check_results(*jax.tree.map(lambda x, i=i: x[i], results), new, cache)


def on_mesh(rng, mesh, kv_heads):
    """A call's inputs, the same on a mesh, and the specs of those."""
    cache = filled_cache(rng, [5, 17], 32, kv_heads, 64, "fp8")
    heads = "model" if kv_heads > 1 else None
    inputs = *new_tokens(rng, cache, 2, 2), cache, np.int32([2, 1]), normal(rng, (2 * kv_heads,))
    of_cache = jax.tree.map(lambda leaf: jax.P(*("data", heads)[: leaf.ndim]), cache)
    new = jax.P("data", None, heads)
    specs = jax.P("data", None, "model"), new, new, of_cache, jax.P("data"), jax.P("model")
    return inputs, jax.tree.map(lambda x, spec: place(x, mesh, *spec), inputs, specs), specs


def step(q, k, v, cache, lengths, sinks):
    rotary = rotary_tables(32, 64)
    return jaxq.cached_attention(q, k, v, cache, lengths=lengths, sinks=sinks, rotary=rotary)


def check_on_mesh(function, inputs, placed):
    (result, after), collectives = run(function, *placed)
    assert collectives == []
    check_results(result, after, inputs[:3], *inputs[3:5], rotary_tables(32, 64), sinks=inputs[5])
    for new, old in zip(
        *map(jax.tree.leaves, ((result, after), (placed[0], placed[3]))), strict=True
    ):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@in_both_modes
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_sharding_by_batch_and_head(rng, mode, kv_heads):
    check_on_mesh(step, *on_mesh(rng, make_mesh(mode), kv_heads)[:2])


def test_inside_shard_map(rng):
    mesh = make_mesh(EXPLICIT)
    inputs, placed, specs = on_mesh(rng, mesh, 2)
    manual = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(specs[0], specs[3]))
    check_on_mesh(manual, inputs, placed)


@in_both_modes
def test_an_empty_cache_can_be_made_on_a_mesh(mode):
    mesh = make_mesh(mode)
    sharding = jax.NamedSharding(mesh, jax.P("data", "model"))
    cache = jaxq.KVCache.empty(2, 8, 2, 64, "int8", sharding=sharding).replace(lengths=1)
    for leaf in jax.tree.leaves(cache):
        assert_sharded(leaf, mesh, *("data", "model")[: leaf.ndim])
    with pytest.raises(ValueError, match="kv_heads=3 cannot be split among 2 devices"):
        jaxq.KVCache.empty(2, 8, 3, 64, sharding=sharding)


def test_an_exported_step_takes_a_cache():
    cache, *new = abstract_call("int8", capacity=32)
    export = jax.export.export(jax.jit(twice), disabled_checks=jaxq.export.disabled_checks())
    exported = export(cache, *new)
    assert jax.export.deserialize(exported.serialize()).in_tree == exported.in_tree


@pytest.fixture
def for_cuda(monkeypatch):
    """Lowering runs no kernel, so it can be tested with a build that has none for CUDA."""
    planner = SimpleNamespace(plan_cached_attention=lambda **sizes: sizes["head_dim"])
    monkeypatch.setattr(native, "usable", lambda platform: True)
    monkeypatch.setattr(native, "cuda_device", lambda: (90, 132, 227 * 1024, True))
    monkeypatch.setattr(native, "module", lambda platform: planner)

    def lower(cache, *new, **options):
        traced = jax.jit(functools.partial(jaxq.cached_attention, **options)).trace(*new, cache)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


@pytest.mark.parametrize(("format", "aliased"), [("bfloat16", "3478"), ("fp8", "347856")])
def test_on_cuda_it_is_one_call_that_updates_the_cache(for_cuda, format, aliased):
    text = for_cuda(*abstract_call(format, dim=80, capacity=64), rotary=rotary_tables(64, 80))
    assert re.findall(r"custom_call @(\w+)", text) == [native.target("cached_attention")]
    pairs = re.findall(r"output_tuple_indices = \[(\d+)\],\s*operand_index = (\d+)", text)
    assert sorted(pairs) == [(str(i), operand) for i, operand in enumerate(aliased, 1)]
    assert f"tensor<{2 * 2 * 80}xui8>" in text
    operations = set(re.findall(r"stablehlo\.(\w+)", text))
    assert operations <= {"custom_call", "constant", "broadcast_in_dim", "output_operand_alias"}


def test_on_cuda_what_has_no_kernel_takes_plain_jax(for_cuda):
    assert "custom_call" not in for_cuda(*abstract_call("float32"))
    with pytest.warns(RuntimeWarning, match="head dimensions up to 256"):
        assert "custom_call" not in for_cuda(*abstract_call("int8", dim=272))


def test_it_has_no_derivative():
    cache, x = jaxq.KVCache.empty(1, 4, 1, 16), jnp.ones((1, 1, 1, 16))
    gradient = jax.grad(lambda q: jaxq.cached_attention(q, x, x, cache)[0].sum())
    with pytest.raises(TypeError, match="has no derivative"):
        jax.eval_shape(gradient, x)
