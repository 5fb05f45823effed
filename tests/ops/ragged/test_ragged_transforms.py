"""`ragged_dot` under vmap, differentiation, scan and shard_map."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from meshes import EXPLICIT, assert_sharded, in_both_modes, make_mesh, place, run
from oracle import BF16, DTYPES, F32, abstract_qarray, normal, random_weights
from ragged_cases import INT32, SCHEMES, assert_ragged, awkward_routings, spoil

E, M, K, N = 3, 9, 70, 21
ROUTINGS = np.int32([[2, 0, 4], [0, INT32.max, INT32.max], [3, -2, 6], [0, 0, 0]])


def index(tree, position):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[position], tree)


@pytest.mark.parametrize("format", ["int4", "sub1", "lut4"])
def test_vmap_over_any_operands(rng, format):
    weights, x = random_weights(rng, (4, E, K, N), SCHEMES[format]), normal(rng, (4, M, K), BF16)
    x[0, 8, 3] = x[2, 1, 0] = np.nan
    choices = [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes]
    choices = choices if format == "int4" else choices[:1]

    @jax.jit
    def run(stacked, first):
        def operands(axes):
            return [(first if a is None else stacked)[i] for i, a in enumerate(axes)]

        return [jax.vmap(jaxq.ragged_dot, axes)(*operands(axes)) for axes in choices]

    stacked = x, weights.qw, ROUTINGS
    for axes, y in zip(choices, jax.device_get(run(stacked, index(stacked, 0))), strict=True):
        for call in range(4):
            of_x, of_weights, of_sizes = (0 if axis is None else call for axis in axes)
            assert_ragged(y[call], x[of_x], weights.dense[of_weights], ROUTINGS[of_sizes])


def test_nested_vmap_over_inner_axes(rng):
    weights, x = random_weights(rng, (E, K, N)), normal(rng, (M, 2, K, 4))
    over_x = jax.vmap(jaxq.ragged_dot, (1, None, None))
    y = np.asarray(jax.jit(jax.vmap(over_x, (3, None, 1)))(x, weights.qw, ROUTINGS.T))
    for outer, inner in np.ndindex(4, 2):
        assert_ragged(y[outer, inner], x[:, inner, :, outer], weights.dense, ROUTINGS[outer])


@pytest.mark.parametrize("axes", [(0, None, None), (0, None, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize(("calls", "m"), [(2, 5), (0, 5), (2, 0)])
def test_vmap_is_one_call_of_any_size(axes, calls, m):
    single = jnp.ones((m, K), BF16), abstract_qarray((E, K, N)), jnp.ones(E, jnp.int32)

    def widen(leaf):
        return jax.ShapeDtypeStruct((calls, *leaf.shape), leaf.dtype)

    operands = [
        operand if axis is None else jax.tree.map(widen, operand)
        for operand, axis in zip(single, axes, strict=True)
    ]
    traced = jax.jit(jax.vmap(jaxq.ragged_dot, axes)).trace(*operands)
    assert str(traced.jaxpr).count("jaxq_ragged_dot") == 1
    assert traced.lower().out_info.shape == (calls, m, N)


@pytest.mark.parametrize(
    ("format", "dtype"),
    list(zip(["int4", "int8", "lut4", "int2", "nvfp4", "sub1"], itertools.cycle(DTYPES))),
    ids=str,
)
def test_derivatives(rng, format, dtype):
    weights = random_weights(rng, (5, K, N), SCHEMES[format])
    x, tangent, cotangent = (normal(rng, (40, width), dtype) for width in (K, K, N))
    cotangent[7, 2] = np.nan

    @jax.jit
    def run(qw, sizes):
        def multiply(x):
            return jaxq.ragged_dot(x, qw, sizes)

        return jax.jvp(multiply, (x,), (tangent,))[1], *jax.vjp(multiply, x)[1](cotangent)

    cases = [(weights.qw, sizes) for sizes in awkward_routings(rng, 40)]
    for qw, sizes in [*cases, (spoil(weights.qw, (0, 2, 4)), [0, 20, 0, 3, 0])]:
        y_dot, x_bar = run(jax.device_put(qw), np.int32(sizes))
        assert y_dot.dtype == x_bar.dtype == dtype
        assert_ragged(y_dot, tangent, weights.dense, sizes)
        assert_ragged(x_bar, cotangent, weights.dense.mT, sizes)


def test_gradients_under_vmap_and_of_second_order(rng):
    weights, x, cotangent = random_weights(rng, (E, K, N)), normal(rng, (M, K)), normal(rng, (M, N))

    def gradient(cotangent, sizes):
        return jax.grad(lambda x: (jaxq.ragged_dot(x, weights.qw, sizes) * cotangent).sum())(x)

    @jax.jit
    def run(cotangent):
        second = jax.grad(lambda cotangent: (gradient(cotangent, ROUTINGS[0]) * x).sum())
        return jax.vmap(gradient, (None, 0))(cotangent, ROUTINGS), second(cotangent)

    first, second = jax.device_get(run(cotangent))
    for x_bar, sizes in zip(first, ROUTINGS, strict=True):
        assert_ragged(x_bar, cotangent, weights.dense.mT, sizes)
    assert_ragged(second, x, weights.dense, ROUTINGS[0])


def test_weights_are_frozen(rng):
    qw, x = random_weights(rng, (E, K, N)).qw, normal(rng, (M, K))
    grad = jax.grad(lambda qw: jaxq.ragged_dot(x, qw, ROUTINGS[0]).sum(), allow_int=True)
    leaves = [leaf for leaf in jax.tree.leaves(grad(qw)) if leaf.dtype != jax.dtypes.float0]
    assert leaves
    assert not any(np.asarray(leaf).any() for leaf in leaves)


@pytest.mark.parametrize("format", ["int4", "sub1"])
def test_scan_over_layers(rng, format):
    weights, x = random_weights(rng, (4, E, K, N), SCHEMES[format]), normal(rng, (M, K))
    layers = weights.qw, ROUTINGS
    y = np.asarray(jax.lax.map(lambda layer: jaxq.ragged_dot(x, *layer), layers))
    for layer, sizes in enumerate(ROUTINGS):
        assert_ragged(y[layer], x, weights.dense[layer], sizes)


@pytest.mark.parametrize("split", ["rows", "experts"])
def test_shard_map_and_its_gradient(rng, split):
    weights, x, cotangent = random_weights(rng, (E, K, N)), normal(rng, (M, K)), normal(rng, (M, N))
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    sharded, replicated = jax.P("devices"), jax.P()
    of_x, of_weights = (sharded, replicated) if split == "rows" else (replicated, sharded)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(of_x, of_weights, sharded, sharded), out_specs=(sharded, of_x)
    )
    def run(x, qw, sizes, cotangent):
        y, pull_back = jax.vjp(lambda x: jaxq.ragged_dot(x, qw, sizes), x)
        assert jax.typeof(y).manual_axis_type.varying == {"devices"}
        return y, *pull_back(cotangent)

    y, x_bar = run(x, jax.device_get(weights.qw), ROUTINGS[0], cotangent)
    assert_ragged(y, x, weights.dense, ROUTINGS[0])
    assert_ragged(x_bar, cotangent, weights.dense.mT, ROUTINGS[0])


def test_the_gradient_holds_one_float_expert_at_a_time():
    experts, width = 64, 2048
    x, sizes = jax.ShapeDtypeStruct((64, width), BF16), jax.ShapeDtypeStruct((experts,), np.int32)
    grad = jax.grad(lambda *operands: jaxq.ragged_dot(*operands).astype(F32).sum())
    compiled = jax.jit(grad).lower(x, abstract_qarray((experts, width, width)), sizes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * width * width * 4


def test_nested_vmap_over_experts_and_rows(rng):
    weights, x = random_weights(rng, (2, E, K, N)), normal(rng, (2, 4, M, K))
    own_experts, own_sizes = (0, 0, None), (0, None, 0)

    @jax.jit
    def run(x, qw):
        inside = jax.vmap(jax.vmap(jaxq.ragged_dot, own_experts), (1, None, 0), 1)
        outside = jax.vmap(jax.vmap(jaxq.ragged_dot, own_sizes), own_experts)
        return inside(x, qw, ROUTINGS), outside(x, qw, ROUTINGS)

    for y, i, j in itertools.product(jax.device_get(run(x, weights.qw)), range(2), range(4)):
        assert_ragged(y[i, j], x[i, j], weights.dense[i], ROUTINGS[j])


@in_both_modes
@pytest.mark.parametrize("axes", [(0, None, None), (0, None, 0), (0, 0, 0)], ids=str)
def test_vmap_on_a_mesh_moves_neither_rows_nor_experts(rng, mode, axes):
    mesh, weights = make_mesh(mode), random_weights(rng, (4, 4, K, N))
    x, sizes = normal(rng, (4, M, K)), np.pad(ROUTINGS, ((0, 0), (0, 1)), constant_values=1)
    operands = [
        place(index(value, 0), mesh, *spec) if axis is None else place(value, mesh, "data", *spec)
        for value, spec, axis in zip(
            (x, weights.qw, sizes), ((), ("model",), ()), axes, strict=True
        )
    ]

    def both_passes(x, qw, sizes):
        y, pull_back = jax.vjp(lambda x: jax.vmap(jaxq.ragged_dot, axes)(x, qw, sizes), x)
        return y, *pull_back(y)

    with jax.set_mesh(mesh):
        (y, x_bar), collectives = run(both_passes, *operands)
    assert set(collectives) == {("all-reduce", "f32")}
    assert_sharded(y, mesh, "data")
    y, x_bar = jax.device_get((y, x_bar))
    for call in range(4):
        dense, own = (
            a[0 if i is None else call] for a, i in [(weights.dense, axes[1]), (sizes, axes[2])]
        )
        assert_ragged(y[call], x[call], dense, own)
        assert_ragged(x_bar[call], y[call], dense.mT, own)


@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_vmap_keeps_its_explicit_axis_whichever_operands_have_it(axes):
    mesh = make_mesh(EXPLICIT)

    def placed(leaf, axis):
        shape, spec = (leaf.shape, jax.P()) if axis is None else ((2, *leaf.shape), jax.P("data"))
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    single = np.ones((M, K), F32), abstract_qarray((E, K, N)), ROUTINGS[0]
    operands = [
        jax.tree.map(functools.partial(placed, axis=axis), operand)
        for operand, axis in zip(single, axes, strict=True)
    ]
    for function in (jaxq.ragged_dot, jax.grad(lambda *a: jaxq.ragged_dot(*a).sum())):
        with jax.set_mesh(mesh):
            (result,) = jax.jit(jax.vmap(function, axes)).trace(*operands).jaxpr.out_avals
        assert result.sharding.spec == jax.P("data", None, None)


def test_the_operands_have_jax_s_names_too(rng):
    weights, x, sizes = random_weights(rng, (E, K, N)), normal(rng, (M, K)), ROUTINGS[0]
    for named in ({"lhs": x, "rhs": weights.qw}, {"x": x, "qw": weights.qw}):
        assert_ragged(jaxq.ragged_dot(**named, group_sizes=sizes), x, weights.dense, sizes)
    with pytest.raises(TypeError, match="exactly one of x and lhs"):
        jaxq.ragged_dot(x, weights.qw, sizes, lhs=x)
    with pytest.raises(TypeError, match="needs group_sizes"):
        jaxq.ragged_dot(x, rhs=weights.qw)
