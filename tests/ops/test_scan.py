"""On a CPU, a scan's kernels read each layer of a stack in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxq
import jaxq.nnx
from accelerated import packed_and_float
from cpu_cases import on_cpu  # noqa: F401
from oracle import Scheme, assert_same_bits, normal, random_weights

WIDTH = 512


def multiply(x, qw):
    return x @ qw, None


def scanned(body, **options):
    return lambda x, stack: lax.scan(body, x, stack, **options)[0]


def assert_in_place(fn, x, stack, layer_bytes):
    """Returns the result."""
    compiled = jax.jit(fn).lower(x, stack).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < layer_bytes / 4
    return compiled(x, stack)


def one_by_one(body, x, stack, order=range(3)):
    for layer in order:
        x, _ = jax.jit(body)(x, jax.tree.map(lambda leaf, i=layer: np.asarray(leaf)[i], stack))
    return x


def one_expert(x, stack):
    return jaxq.expert_mlp(x, np.zeros((2, 1), np.int32), jnp.ones((2, 1)), (stack, stack), stack)


BODIES = {
    "plain": multiply,
    "jit": jax.jit(multiply),
    "checkpoint": jax.checkpoint(multiply),
    "int8": lambda x, qw: (jaxq.matmul(x, qw, qw.channel_scales, "int8"), None),
    "twice": lambda x, qw: (x @ qw @ qw, None),
    "vmap": lambda x, qw: (jax.vmap(lambda row: row @ qw)(x), None),
    "ragged": lambda x, qw: (jaxq.ragged_dot(x, qw.reshape(1, *qw.shape), jnp.array([2])), None),
    "experts": lambda x, qw: (one_expert(x, qw.reshape(1, *qw.shape)), None),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies(rng, name):
    stack, x = random_weights(rng, (3, WIDTH, WIDTH)).qw, normal(rng, (2, WIDTH))
    y = assert_in_place(scanned(BODIES[name]), x, stack, stack.nbytes / 3)
    assert_same_bits(y, one_by_one(BODIES[name], x, stack))


@pytest.mark.parametrize(
    "scheme", [Scheme("int8", -1, False), Scheme("lut4"), Scheme("nf4"), Scheme("mxfp4")], ids=str
)
@pytest.mark.parametrize(("reverse", "unroll"), [(True, 1), (False, 2)])
def test_formats_and_orders(rng, scheme, reverse, unroll):
    stack, x = random_weights(rng, (3, WIDTH, WIDTH), scheme).qw, normal(rng, (2, WIDTH))
    y = assert_in_place(
        scanned(multiply, reverse=reverse, unroll=unroll), x, stack, stack.nbytes / 3
    )
    assert_same_bits(y, one_by_one(multiply, x, stack, range(3)[:: -1 if reverse else 1]))


def test_a_scan_within_a_scan(rng):
    stack, x = random_weights(rng, (2, 3, WIDTH, WIDTH)).qw, normal(rng, (2, WIDTH))
    nested = scanned(lambda x, inner: (scanned(multiply)(x, inner), None))
    y = assert_in_place(nested, x, stack, stack.nbytes / 6)
    assert_same_bits(y, one_by_one(multiply, x, stack.reshape(6, WIDTH, WIDTH), range(6)))


def test_inputs_of_an_inner_scan_have_another_index(rng):
    stack, rows = random_weights(rng, (3, 64, 64)).qw, normal(rng, (5, 2, 64))
    y = jax.jit(lambda stack: lax.map(lambda qw: lax.map(lambda x: x @ qw, rows), stack))(stack)
    assert_same_bits(y, np.stack([rows @ qw for qw in stack]))


def test_accelerated_layers(rng):
    def layer(x, p):
        h = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)) * p["gain"][None]
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None

    def model(params, x):
        return scanned(layer)(x, params)

    shapes = dict.fromkeys(["gate", "up", "down"], (3, WIDTH, WIDTH)) | {"gain": (3, WIDTH)}
    x = normal(rng, (1, WIDTH))
    packed, floats = packed_and_float(rng, model, shapes, x)
    y = assert_in_place(jaxq.accelerate(model), packed, x, WIDTH * WIDTH / 2)
    np.testing.assert_allclose(y, model(floats, x), rtol=1e-3, atol=1e-4 * np.abs(y).max())


def test_a_scanned_flax_model(rng):
    layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    graph, state = nnx.split(jaxq.nnx.quantize_model(layers, "int4"))
    through = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    x = normal(rng, (2, WIDTH))
    y = assert_in_place(
        lambda x, state: through(x, nnx.merge(graph, state)), x, state, WIDTH**2 / 2
    )
    assert_same_bits(y, one_by_one(lambda x, one: (nnx.merge(graph, one)(x), None), x, state))


def test_effects_and_branches_still_work(rng):
    stack, x, seen = random_weights(rng, (3, 64, 64)).qw, normal(rng, (2, 64)), []

    def noted(x, qw):
        jax.debug.callback(seen.append, x, ordered=True)
        return multiply(x, qw)

    def branching(x, qw):
        return lax.cond(
            x.size > x[0, 0] * 0, functools.partial(multiply, x), lambda _: (x, None), qw
        )

    for body in (noted, branching):
        assert_same_bits(jax.jit(scanned(body))(x, stack), one_by_one(multiply, x, stack))
    jax.effects_barrier()
    assert len(seen) == 3
