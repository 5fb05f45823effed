"""`matmul` and `ragged_dot` over a mesh: their results, and what the devices exchange."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxq
from jaxq._src.array.transform import InputTransform
from jaxq.sharding import leaf_specs
from meshes import AUTO, EXPLICIT, assert_sharded, in_both_modes, make_mesh, place, run
from oracle import (
    BF16,
    F32,
    INT8,
    SUB1,
    Call,
    Scheme,
    assert_product,
    assert_same_bits,
    float64,
    normal,
    random_weights,
    random_x,
    tolerance,
)

M, K, N = 8, 512, 64
TILED = [
    Scheme("int4", 128),
    Scheme("int8", -1, False),
    Scheme("fp8", -1),
    Scheme("int2", 32, False),
    Scheme("ternary", 128),
    Scheme("int3", 16, False),
    Scheme("nf4", -1),
    Scheme("lut4", 32),
    Scheme("nvfp4", 16),
]
SUM, PEAK = ("all-reduce", "f32"), ("all-reduce", "s32")


def check_sharded_calls(calls, mesh, tokens=None, k=None, n=None):
    """Runs the calls as one program, checks them, and gives the results and the collectives."""

    def multiply(operands):
        return [
            jaxq.matmul(x, qw, bias, call.activations, x_scale, call.out_dtype)
            for call, (x, qw, bias, x_scale) in zip(calls, operands, strict=True)
        ]

    operands = [
        (place(c.x, mesh, tokens, k), place(c.weights.qw, mesh, k, n), c.bias, c.x_scale)
        for c in calls
    ]
    results, collectives = run(multiply, operands)
    for call, y in zip(calls, results, strict=True):
        assert call.mismatch(np.asarray(y)) is None, str(call)
        assert_sharded(y, mesh, tokens, n)
    return results, collectives


def plain_calls(rng, schemes):
    return [
        Call(normal(rng, (M, K), dtype), random_weights(rng, (K, N), scheme), normal(rng, N))
        for scheme, dtype in zip(schemes, itertools.cycle([BF16, F32]))
    ]


@in_both_modes
def test_tokens_and_channels_need_no_collective_and_keep_their_bits(rng, mode):
    calls = plain_calls(rng, [*TILED, SUB1])
    calls.append(calls[1]._replace(activations="int8"))
    results, collectives = check_sharded_calls(calls, make_mesh(mode), tokens="data", n="model")
    assert collectives == []
    if jax.default_backend() == "cpu":
        assert_same_bits(results[0], jaxq.matmul(calls[0].x, calls[0].weights.qw, calls[0].bias))


@in_both_modes
def test_inputs_need_one_sum_in_float32(rng, mode):
    calls = plain_calls(rng, TILED)
    calls.append(calls[0]._replace(activations="int8", out_dtype=F32))  # Groups have their scales.
    calls.append(calls[1]._replace(x=random_x(rng, (M, K), INT8), x_scale=normal(rng, M)))
    _, collectives = check_sharded_calls(calls, make_mesh(mode, model=4), k="model")
    assert collectives == [SUM] * len(calls)


@in_both_modes
def test_a_scale_for_each_token_needs_the_peak_of_all_inputs(rng, mode):
    pairs = [("int8", "int8"), ("int8", "int16"), ("int4", "int4"), ("fp8", "fp8")]
    pairs += [("int6", "int16"), ("lut4", "fp8")]
    x = random_x(rng, (M, K), F32)
    x[1, 300], x[2] = np.nan, 0
    calls = [
        Call(x, random_weights(rng, (K, N), Scheme(format, -1)), normal(rng, N), None, activations)
        for format, activations in pairs
    ]
    _, collectives = check_sharded_calls(calls, make_mesh(mode), tokens="data", k="model")
    assert collectives == [SUM] * len(calls) + [PEAK] * len(calls)


@pytest.mark.parametrize(
    "mode", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=["auto", "explicit", "mixed"]
)
def test_both_axes_of_the_weights_at_once(rng, mode):
    calls = plain_calls(rng, TILED[:1])
    assert check_sharded_calls(calls, make_mesh(mode), k="data", n="model")[1] == [SUM]


@in_both_modes
def test_eagerly_with_a_host_array_and_a_transform(rng, mode):
    mesh, weights, x = make_mesh(mode), random_weights(rng, (K, N)), normal(rng, (M, K))
    order = rng.permutation(K).astype(np.int32)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(jnp.asarray(order)))
    qw = place(qw, mesh, "model", "data")
    assert_product(x @ qw, x[:, order], weights.dense)
    assert_product(place(x, mesh, None, "model") @ qw, x[:, order], weights.dense)


@in_both_modes
def test_sharded_inputs_meet_weights_that_cannot_be_split(rng, mode):
    mesh, x = make_mesh(mode, model=4), normal(rng, (M, 200))
    weights = [random_weights(rng, (200, 24), scheme) for scheme in (Scheme(), SUB1)]
    qws = [place(w.qw, mesh) for w in weights]
    results, _ = run(lambda x, qws: [x @ qw for qw in qws], place(x, mesh, None, "model"), qws)
    for y, w in zip(results, weights, strict=True):
        assert_product(y, x, w.dense)


@in_both_modes
def test_an_odd_number_of_groups_over_two_devices(rng, mode):
    mesh, k = make_mesh(mode), 107 * 128
    weights = random_weights(rng, (k, 16), Scheme("int4", 128, False))
    x, cotangent = normal(rng, (M, k)), normal(rng, (M, 16))

    def both_passes(x, qw):
        y, pull_back = jax.vjp(lambda x: x @ qw, x)
        return y, *pull_back(cotangent)

    for spec in [("model",), ()]:
        qw = place(weights.qw, mesh, *spec)
        (y, x_bar), collectives = run(both_passes, place(x, mesh, None, "model"), qw)
        assert_product(y, x, weights.dense)
        assert_product(x_bar, cotangent, weights.dense.T)
        assert collectives == [SUM] or not spec


@in_both_modes
def test_weights_split_over_the_data_axis_are_gathered_packed(rng, mode):
    mesh, weights, x = make_mesh(mode), random_weights(rng, (K, N)), normal(rng, (M, K))
    y, collectives = run(
        jaxq.matmul, place(x, mesh, "data"), place(weights.qw, mesh, "data", "model")
    )
    assert_product(y, x, weights.dense)
    assert_sharded(y, mesh, "data", "model")
    assert ("all-gather", "u32") in collectives
    assert SUM not in collectives


def test_jit_s_in_shardings_with_host_arrays(rng):
    mesh, weights, x = make_mesh(AUTO), random_weights(rng, (K, N)), normal(rng, (M, K))
    specs = P("data"), leaf_specs(weights.qw, P(None, "model"))
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    multiply = jax.jit(jaxq.matmul, in_shardings=shardings)
    y, collectives = run(multiply, x, jax.device_get(weights.qw))
    assert_product(y, x, weights.dense)
    assert collectives == []


def test_out_sharding(rng):
    mesh, weights, x = make_mesh(EXPLICIT), random_weights(rng, (K, N)), normal(rng, (M, K))
    cases = [
        ((None, "model"), ("model",), P("model"), [SUM]),
        (("model",), (None, "model"), P(None, "model"), [("all-gather", "f32")]),
    ]
    with jax.set_mesh(mesh):
        for of_x, of_weights, of_result, expected in cases:
            multiply = functools.partial(jaxq.matmul, out_sharding=of_result)
            y, collectives = run(
                multiply, place(x, mesh, *of_x), place(weights.qw, mesh, *of_weights)
            )
            assert_product(y, x, weights.dense)
            assert_sharded(y, mesh, *of_result)
            assert collectives == expected
    with pytest.raises(TypeError, match="out_sharding must be"):
        jaxq.matmul(x, weights.qw, out_sharding="model")


@pytest.mark.parametrize(
    "mode", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=["auto", "explicit", "mixed"]
)
def test_derivatives_through_a_scan_of_tensor_parallel_layers(rng, mode):
    mesh = make_mesh(mode)
    up, down = (random_weights(rng, shape) for shape in [(2, N, K), (2, K, N)])
    x, bias, cotangent = normal(rng, (M, N)), normal(rng, N), normal(rng, (M, N))

    def both_modes(x, bias, cotangent, layers):
        def model(x, bias):
            return jax.lax.scan(lambda x, w: (jaxq.matmul(x @ w[0], w[1], bias), None), x, layers)[
                0
            ]

        y, pull_back = jax.vjp(model, x, bias)
        return y, pull_back(cotangent), jax.jvp(lambda x: model(x, bias), (x,), (cotangent,))[1]

    layers = place(up.qw, mesh, None, None, "model"), place(down.qw, mesh, None, "model")
    with jax.set_mesh(mesh):
        (y, (x_bar, bias_bar), y_dot), collectives = run(
            both_modes, place(x, mesh, "data"), bias, place(cotangent, mesh, "data"), layers
        )
    first, second = up.dense @ down.dense
    assert_product(y, x, first @ second, bias @ second + bias)
    assert_product(x_bar, cotangent, (first @ second).T)
    assert_product(y_dot, cotangent, first @ second)
    assert_product(bias_bar, cotangent.sum(0), second.T + np.eye(N))
    assert set(collectives) == {SUM}


@in_both_modes
def test_vmap_and_stacks(rng, mode):
    mesh, x = make_mesh(mode), normal(rng, (2, M, K))
    single, stack = random_weights(rng, (K, N)), random_weights(rng, (2, K, N), Scheme("lut4"))
    sparse, biases = random_weights(rng, (2, K, N), SUB1), normal(rng, (2, N))

    def multiply(x, biases, single, stack, sparse):
        over_tokens = jax.vmap(jaxq.matmul, (0, None, 0))(x, single, biases)
        return over_tokens, jax.vmap(jaxq.matmul)(x, stack), x @ stack, x @ sparse

    qws = [place(w.qw, mesh, "data", None, "model") for w in (stack, sparse)]
    arguments = place(x, mesh, "data"), place(biases, mesh, "data")
    results, collectives = run(multiply, *arguments, place(single.qw, mesh, None, "model"), *qws)
    assert collectives == []
    assert_product(results[0], x, single.dense, biases[:, None])
    for y, weights in zip(results[1:], [stack, stack, sparse], strict=True):
        assert_product(y, x, weights.dense)
        assert_sharded(y, mesh, "data", None, "model")


@pytest.mark.parametrize("scheme", [Scheme(), SUB1], ids=str)
def test_shard_map_over_channels_sums_the_gradient(rng, scheme):
    mesh, weights = make_mesh(AUTO, model=4), random_weights(rng, (K, N), scheme)
    x, cotangent, channels = normal(rng, (M, K)), normal(rng, (M, N)), P(None, "model")
    qw = place(weights.qw, mesh, *channels)

    @jax.shard_map(
        mesh=mesh, in_specs=(P(), leaf_specs(qw, channels), channels), out_specs=(channels, P())
    )
    def both_passes(x, qw, cotangent):
        assert qw.shape == (K, N // 4)
        y, pull_back = jax.vjp(lambda x: x @ qw, x)
        return y, *pull_back(cotangent)

    (y, x_bar), collectives = run(both_passes, x, qw, cotangent)
    assert_product(y, x, weights.dense)
    assert_product(x_bar, cotangent, weights.dense.T)
    assert collectives == [SUM]


def test_shard_map_over_tokens_and_inputs(rng):
    mesh, weights = make_mesh(EXPLICIT), random_weights(rng, (K, N))
    call = Call(normal(rng, (M, K)), weights, normal(rng, N), activations="int8")
    specs = P("data", "model"), leaf_specs(weights.qw, P("model"), mesh), P()

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("data"))
    def multiply(x, qw, bias):
        with jaxq.use_kernel("dequantize"):  # The loops of plain JAX must vary as x does.
            return jax.lax.psum(jaxq.matmul(x, qw, bias / 2, "int8"), "model")

    def both_passes(x, qw, bias):
        y, pull_back = jax.vjp(lambda bias: multiply(x, qw, bias), bias)
        return y, *pull_back(jnp.ones_like(y))

    x, qw = place(call.x, mesh, "data", "model"), place(weights.qw, mesh, "model")
    with jax.set_mesh(mesh):
        y, bias_bar = jax.jit(both_passes)(x, qw, call.bias)
    assert call.mismatch(np.asarray(y)) is None
    assert_same_bits(bias_bar, np.full(N, M, F32))


@in_both_modes
def test_shard_map_over_some_of_the_axes(rng, mode):
    mesh, weights, x = make_mesh(mode), random_weights(rng, (K, N)), normal(rng, (M, K))
    multiply = jax.shard_map(
        jaxq.matmul, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    arguments = place(x, mesh, "data", "model"), place(weights.qw, mesh, "model")
    if mode == AUTO:
        with pytest.warns(RuntimeWarning, match="Auto axes inside shard_map"):
            y, _ = run(multiply, *arguments)
    else:
        y, collectives = run(multiply, *arguments)
        if jax.__version_info__ >= (0, 11):  # Before, shard_map itself gathers its arguments.
            assert collectives == [SUM]
    assert_product(y, x, weights.dense)


def test_shard_map_refuses_leaves_that_are_no_shard(rng):
    mesh, x = make_mesh(AUTO), normal(rng, (M, K))
    sparse = random_weights(rng, (K, N), SUB1).qw
    sparse = dataclasses.replace(sparse, codes=jnp.pad(sparse.codes, (0, len(sparse.codes) % 2)))
    for qw, cause in [(random_weights(rng, (K, N)).qw, "leaf_specs"), (sparse, "jaxq.shard")]:
        multiply = jax.shard_map(jaxq.matmul, mesh=mesh, in_specs=(P(), P("model")), out_specs=P())
        with pytest.raises(ValueError, match=cause):
            jax.eval_shape(multiply, x, qw)


def assert_close(actual, expected):
    assert np.linalg.norm(float64(actual) - expected) <= tolerance(F32) * np.linalg.norm(expected)


def by_expert(x, dense, sizes):
    rows = np.zeros((len(x), dense.shape[-1]))
    for expert, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        rows[end - size : end] = float64(x[end - size : end]) @ dense[expert]
    return rows


@in_both_modes
def test_ragged_dot_leaves_the_experts_where_they_are(rng, mode):
    mesh, weights = make_mesh(mode), random_weights(rng, (4, 128, N), Scheme("lut4", 16))
    x, cotangent, sizes = normal(rng, (12, 128)), normal(rng, (12, N)), np.int32([3, 0, 5, 2])

    def both_passes(x, qws, cotangent):
        y, pull_back = jax.vjp(lambda x: jaxq.ragged_dot(x, qws[0], sizes), x)
        return y, *pull_back(cotangent), jaxq.ragged_dot(x, qws[1], sizes)

    qws = place(weights.qw, mesh, "data", None, "model"), place(weights.qw, mesh, None, "model")
    (y, x_bar, over_inputs), collectives = run(
        both_passes, place(x, mesh), qws, place(cotangent, mesh, None, "model")
    )
    assert set(collectives) == {SUM}
    expected = by_expert(x, weights.dense, sizes)
    pairs = (
        (y, expected),
        (over_inputs, expected),
        (x_bar, by_expert(cotangent, weights.dense.mT, sizes)),
    )
    for actual, rows in pairs:
        assert_close(actual, rows)


def test_ragged_dot_by_expert_under_shard_map(rng):
    mesh, weights = make_mesh(AUTO, experts=4), random_weights(rng, (8, 128, N))
    x, sizes = normal(rng, (4, 6, 128)), rng.multinomial(6, [0.5, 0.5], 4).astype(np.int32)
    multiply = jax.shard_map(
        jaxq.ragged_dot, mesh=mesh, in_specs=P("experts"), out_specs=P("experts")
    )
    x, sizes = x.reshape(24, 128), sizes.reshape(8)
    y, collectives = run(multiply, x, place(weights.qw, mesh, "experts"), sizes)
    assert collectives == []
    assert_close(y, by_expert(x, weights.dense, sizes))
