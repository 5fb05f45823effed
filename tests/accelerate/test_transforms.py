"""`accelerate` under and around JAX's transformations, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxq
from accelerated import abstract, assert_close, check, in_floats, packed_and_float
from meshes import AUTO, EXPLICIT, assert_sharded, in_both_modes, make_mesh, run
from oracle import normal

D = 64
LAYER = {"w": (D, 2, 32), "bias": (D,)}
STACK = {"w": (3, D, 2, 32), "bias": (3, D)}


def layer(p, x):
    return jnp.tanh(jnp.einsum("td,dnh->tnh", x, p["w"]).reshape(-1, D) + p["bias"][None])


def scanned(p, x, body=layer, **options):
    return lax.scan(lambda x, p: (body(p, x), None), x, p, **options)[0]


def indexed_in_a_loop(p, x):
    return lax.fori_loop(0, 3, lambda i, x: layer(jax.tree.map(lambda w: w[i], p), x), x)


def carried(p, x):
    def body(state):
        return state[0] + 1, state[1], layer(*state[1:])

    return lax.while_loop(lambda state: state[0] < 2, body, (0, p, x))[2]


@jax.custom_jvp
def with_own_jvp(p, x):
    return layer(p, x)


with_own_jvp.defjvp(lambda at, dots: (layer(*at), 2 * dots[1] @ at[0]["w"].reshape(D, D)))


@jax.custom_vjp
def with_own_vjp(p, x):
    return layer(p, x)


with_own_vjp.defvjp(
    lambda p, x: (layer(p, x), p), lambda p, g: (None, 3 * g @ p["w"].reshape(D, D).T)
)

INSIDE = {
    "jit": (LAYER, jax.jit(lambda p, x: jnp.sin(layer(p, x)))),
    "vmap": (STACK, jax.vmap(layer, (0, None))),
    "remat": (LAYER, jax.checkpoint(layer)),
    "scan": (STACK, functools.partial(scanned, body=jax.checkpoint(layer), reverse=True)),
    "fori_loop": (STACK, indexed_in_a_loop),
    "cond": (LAYER, lambda p, x: lax.cond(x.max() > 0, layer, lambda _, x: -x, p, x)),
    "custom_jvp": (LAYER, with_own_jvp),
    "custom_vjp": (LAYER, with_own_vjp),
}


def with_gradients(fn):
    """For x and for the float leaf."""

    def loss(bias, x, p):
        return jnp.square(fn({**p, "bias": bias}, x)).sum()

    def both(p, x):
        value, gradients = jax.value_and_grad(loss, (0, 1))(p["bias"], x, p)
        return value, gradients[0] + 1, gradients[1]

    return both


@pytest.mark.parametrize("name", INSIDE)
def test_values_and_gradients(rng, name):
    (shapes, fn), x = INSIDE[name], normal(rng, (3, D))
    packed, floats = packed_and_float(rng, fn, shapes, x)
    expected = in_floats(with_gradients(fn), floats, x)
    assert_close(jax.jit(with_gradients(jaxq.accelerate(fn)))(packed, x), expected)
    assert_close(jax.jit(jaxq.accelerate(with_gradients(fn)))(packed, x), expected)


def test_weights_carried_through_a_while_loop(rng):
    check(rng, carried, LAYER, normal(rng, (3, D)))


def test_transformations_around(rng):
    def around(fn, p, x):
        first = jax.tree.map(lambda leaf: leaf[0], p)
        return (
            scanned(p, x, jax.checkpoint(fn)),
            jax.vmap(fn, (0, None))(p, x),
            jax.vmap(fn, (None, 1))(first, jnp.stack([x, -x], 1)),
            lax.cond(x.max() > 0, fn, fn, first, x),
            lax.while_loop(lambda x: x.max() > 1, lambda x: fn(first, x), x),
        )

    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, scanned, STACK, x)
    y = jax.jit(functools.partial(around, jaxq.accelerate(layer)))(packed, x)
    assert_close(y, in_floats(functools.partial(around, layer), floats, x))


def test_keywords_static_arguments_and_no_jit(rng):
    def fn(x, times, *, params):
        """Its own words."""
        return {"y": layer(params, x) * len(range(times)), "label": "text"}

    x, fast = normal(rng, (3, D)), jaxq.accelerate(fn)
    packed, floats = packed_and_float(rng, layer, LAYER, x)
    result = fast(x, 2, params=packed)
    assert (result["label"], fast.__doc__) == ("text", fn.__doc__)
    assert_close(result["y"], 2 * in_floats(layer, floats, x))


@pytest.mark.parametrize("is_inside", [False, True])
def test_donation(rng, is_inside):
    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, layer, LAYER, x)
    donating, given = functools.partial(jax.jit, donate_argnums=1), jnp.array(x)
    fast = jaxq.accelerate(donating(layer)) if is_inside else donating(jaxq.accelerate(layer))
    assert_close(fast(packed, given), in_floats(layer, floats, x))
    assert given.is_deleted()


def test_returned_weights_stay_packed(rng):
    x = normal(rng, (3, D))
    packed, _ = packed_and_float(rng, layer, LAYER, x)
    returned, _ = jaxq.accelerate(lambda p, x: (p, layer(p, x)))(packed, x)
    assert returned["w"] is packed["w"]


def test_a_serialized_program_for_any_number_of_tokens(rng):
    pytest.importorskip("flatbuffers")
    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, layer, LAYER, x)
    export = jax.export.export(
        jax.jit(jaxq.accelerate(layer)), disabled_checks=jaxq.export.disabled_checks()
    )
    stored = export(packed, abstract(jax.export.symbolic_shape(f"tokens, {D}"))).serialize()
    assert_close(jax.export.deserialize(stored).call(packed, x), in_floats(layer, floats, x))


def test_no_float_matrix_is_built():
    def fn(p, ids):
        def block(x, w):
            return jnp.einsum("tnh,nhd->td", jnp.einsum("td,ndh->tnh", x, w[0]), w[1]), None

        return lax.scan(block, jnp.take(p["embed"], ids, axis=0), p["layers"])[0] @ p["embed"].T

    shapes = {"embed": (2048, 1024), "layers": [(2, 8, 1024, 128), (2, 8, 128, 1024)]}
    ids = np.arange(4)
    packed = jaxq.pack(fn, abstract(shapes), ids)
    memory = jax.jit(jaxq.accelerate(fn)).lower(packed, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 1024 * 1024  # The smallest matrix, in bfloat16.


MLP = {"embed": (64, 128), "up": (128, 4, 64), "down": (4, 64, 128)}
SPECS = {"embed": P("model"), "up": P(None, "model"), "down": P("model")}
IDS = np.arange(8).reshape(4, 2) * 7


def mlp(p, ids, out_sharding=None):
    x = p["embed"].at[ids].get(out_sharding=out_sharding)
    hidden = jnp.tanh(jnp.einsum("btd,dnh->btnh", x, p["up"]))
    return x + jnp.einsum("btnh,nhd->btd", hidden, p["down"], out_sharding=out_sharding)


@in_both_modes
def test_meshes(rng, mode):
    packed, floats = packed_and_float(rng, mlp, MLP, IDS)
    expected = in_floats(mlp, floats, IDS)
    fn = functools.partial(mlp, out_sharding=P("data") if mode == EXPLICIT else None)
    with jax.set_mesh(mesh := make_mesh(mode)):
        sharded = jaxq.shard(packed, SPECS)
        y, collectives = run(jaxq.accelerate(fn), sharded, jax.device_put(IDS, P("data")))
    assert_close(y, expected)
    assert_sharded(y, mesh, "data")
    assert ("all-gather", "u32") not in collectives


def on_each_device(p, x):
    hidden = jnp.tanh(jnp.einsum("td,dnh->tnh", x, p["up"]))
    return lax.psum(jnp.einsum("tnh,nhd->td", hidden, p["down"]), "model")


@pytest.mark.parametrize(("mode", "is_inside"), [(AUTO, True), (EXPLICIT, True), (AUTO, False)])
def test_shard_map(rng, mode, is_inside):
    shapes, specs = ({name: tree[name] for name in ("up", "down")} for tree in (MLP, SPECS))
    x, mesh = normal(rng, (4, 128)), make_mesh(mode)

    def whole(p, x):
        return jnp.tanh(x @ p["up"].reshape(128, -1)) @ p["down"].reshape(-1, 128)

    def mapped(fn, specs):
        return jax.shard_map(fn, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))

    packed, floats = packed_and_float(rng, whole, shapes, x)
    expected = in_floats(whole, floats, x)
    fast = jaxq.accelerate(mapped(on_each_device, specs))
    if not is_inside:
        fast = mapped(jaxq.accelerate(on_each_device), jaxq.sharding.leaf_specs(packed, specs))
    with jax.set_mesh(mesh):
        y, collectives = run(fast, jaxq.shard(packed, specs), jax.device_put(x, P("data")))
    assert_close(y, expected)
    assert collectives == [("all-reduce", "f32")]
