"""`expert_mlp` under differentiation, vmap, scan, export and a mesh."""

import jax
import numpy as np
import pytest

import jaxq
from expert_cases import random_call, random_layer
from meshes import AUTO, EXPLICIT, assert_sharded, make_mesh, place, run
from oracle import F32, Scheme, abstract_qarray, float64, normal, tolerance

SIZES = E, K, H, N = 4, 64, 128, 40


def test_gradients_against_differences_in_float64(rng):
    layer = random_layer(rng, SIZES, bias=F32)
    (x, choices, weights), cotangent = random_call(rng, layer, (5,), 2, F32), normal(rng, (5, N))
    choices[0, 0] = -1

    def loss(x, weights, *biases):
        return (layer.run(x, choices, weights, layer.arrays[0], biases) * cotangent).sum()

    def exact(x, weights, *biases):
        return (layer._replace(biases=biases).expected(x, choices, weights) * cotangent).sum()

    floats = [x, weights, *layer.biases]
    for index, gradient in enumerate(jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*floats)):
        step = 1e-5 * rng.standard_normal(gradient.shape)
        above, below = (
            exact(*floats[:index], floats[index] + sign * step, *floats[index + 1 :])
            for sign in (1, -1)
        )
        terms = float64(gradient) * step
        # Two products on the way there and two back, and four deviations of their errors' sum.
        assert abs(terms.sum() - (above - below) / 2) < 16 * tolerance(F32) * np.linalg.norm(terms)


def test_the_gradient_unpacks_one_expert_at_a_time():
    experts, k = 64, 1024
    matrices = abstract_qarray((experts, k, 2 * k)), abstract_qarray((experts, k, k))
    call = [jax.ShapeDtypeStruct((8, width), t) for width, t in ((k, F32), (2, "int32"), (2, F32))]
    gradient = jax.jit(jax.grad(lambda *operands: jaxq.expert_mlp(*operands).sum()))
    used = gradient.lower(*call, *matrices).compile().memory_analysis().temp_size_in_bytes
    assert used < 2 * 4 * k * 2 * k


def test_vmap_over_tokens_is_one_call(rng):
    layer = random_layer(rng, SIZES)
    x, choices, weights = random_call(rng, layer, (3, 2), 2, F32)
    mapped = jax.jit(jax.vmap(layer.run, (1, None, 1, None, None), 1))
    arguments = x, choices[:, 0], weights, *layer.arrays
    assert str(mapped.trace(*arguments).jaxpr).count("jaxq_expert_mlp") == 1
    layer.check(mapped(*arguments), x, choices[:, [0, 0]], weights)


def test_vmap_and_scan_over_layers(rng):
    layers = [random_layer(rng, SIZES, bias=F32) for _ in range(2)]
    call = random_call(rng, layers[0], (3,), 2, F32)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(one.arrays for one in layers))

    def one(arrays):
        return layers[0].run(*call, *arrays)

    for y in jax.jit(lambda stacked: (jax.vmap(one)(stacked), jax.lax.map(one, stacked)))(stacked):
        for own, layer in zip(np.asarray(y), layers, strict=True):
            layer.check(own, *call)


def test_export_with_symbolic_tokens(rng):
    layer = random_layer(rng, SIZES)
    call = random_call(rng, layer, (19,), 2, F32)
    shapes = jax.export.symbolic_args_specs(call, "m, _")
    export = jax.export.export(jax.jit(layer.run), disabled_checks=jaxq.export.disabled_checks())
    layer.check(export(*shapes, *layer.arrays).call(*call, *layer.arrays), *call)


@pytest.mark.parametrize(
    ("mode", "split", "options"),
    [
        (AUTO, "experts", {}),
        (EXPLICIT, "experts", {}),
        (AUTO, "inner", {"apart": True, "schemes": [Scheme("int8", -1)], "activations": "int8"}),
        (EXPLICIT, "inner", {}),
    ],
    ids=["auto-experts", "explicit-experts", "auto-inner", "explicit-inner"],
)
def test_a_mesh_moves_no_weights_and_no_tokens(rng, mode, split, options):
    mesh, layer = make_mesh(mode), random_layer(rng, SIZES, bias=F32, **options)
    call = random_call(rng, layer, (6,), 2, F32)
    (*ups, down), biases = layer.arrays
    of_ups, of_down = (
        [("model",)] * 2 if split == "experts" else [(None, None, "model"), (None, "model")]
    )
    matrices = [*(place(up, mesh, *of_ups) for up in ups), place(down, mesh, *of_down)]
    placed = [place(array, mesh, "data") for array in call]
    with jax.set_mesh(mesh):
        y, collectives = run(layer.run, *placed, matrices, biases)
    layer.check(y, *call)
    assert_sharded(y, mesh, "data")
    gathers = [("all-gather", "f32")] if split == "inner" and len(ups) == 1 else []
    assert [one for one in collectives if one[0] != "all-reduce"] == gathers


def test_a_gradient_on_an_explicit_mesh_and_under_shard_map(rng):
    mesh, layer = make_mesh(EXPLICIT), random_layer(rng, SIZES)
    x, choices, weights = random_call(rng, layer, (6,), 2, F32)

    def whole(x, choices, weights, matrices):
        return layer.run(x, choices, weights, matrices, layer.biases)

    @jax.shard_map(out_specs=jax.P("data"))
    def by_hand(x, choices, weights, matrices):
        own = choices - jax.lax.axis_index("model") * (E // 2)
        return jax.lax.psum(whole(x, own, weights, matrices), "model")

    def gradient(function, *arguments):
        return jax.jit(jax.grad(lambda *operands: function(*operands).sum()))(*arguments)

    expected = float64(gradient(whole, x, choices, weights, layer.arrays[0]))
    placed = [place(array, mesh, "data") for array in (x, choices, weights)]
    matrices = [place(qw, mesh, "model") for qw in layer.arrays[0]]
    for function in (whole, by_hand):
        with jax.set_mesh(mesh):
            error = float64(gradient(function, *placed, matrices)) - expected
        assert np.linalg.norm(error) < 4 * tolerance(F32) * np.linalg.norm(expected)
