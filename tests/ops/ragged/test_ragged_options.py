"""`ragged_dot` with a bias and with quantized activations."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from jaxq._src.runtime import native
from meshes import AUTO, EXPLICIT, make_mesh, place
from oracle import (
    BF16,
    F32,
    SUB1,
    Scheme,
    abstract_qarray,
    float64,
    normal,
    quantize_activations,
    random_weights,
    random_x,
)
from ragged_cases import assert_ragged, awkward_routings, groups_of

E, M, K, N = 4, 9, 128, 32
ROUTINGS = np.int32([[2, 0, 4, 1], [0, 9, 9, 0]])
KINDS = [
    (Scheme("int4", 32, False), "int8"),
    (Scheme("int8", -1), "int8"),
    (Scheme("fp8", 128), "fp8"),
    (Scheme("int6", 64), "int16"),
    (Scheme("int4", 128), None),
]


def multiply(x, qw, sizes, bias, activations=None):
    return jaxq.ragged_dot(x, qw, sizes, None, F32, bias=bias, activations=activations)


def check(y, x, weights, sizes, bias, activations=None):
    if activations:
        x = quantize_activations(x, activations, weights.scheme.group_size)
    assert_ragged(y, x, weights.dense, sizes, bias)


@pytest.mark.parametrize(("kernel", "m"), [("auto", 7), ("auto", 150), ("dequantize", 20)], ids=str)
def test_against_float64(rng, kernel, m):
    check_kinds(rng, kernel, m, KINDS[:2] if kernel == "dequantize" else [*KINDS, (SUB1, None)])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["decode", "mma", "dp4a"])
def test_each_cuda_kernel(rng, kernel):
    if kernel != "dp4a" and native.cuda_device()[0] < 75:
        pytest.skip(f"this card cannot run {kernel}")
    check_kinds(rng, kernel, 45, KINDS)


def check_kinds(rng, kernel, m, kinds):
    x, bias = random_x(rng, (m, 141), BF16), normal(rng, (5, 37))
    for scheme, activations in kinds:
        weights = random_weights(rng, (5, 141, 37), scheme)
        run = jax.jit(functools.partial(multiply, activations=activations))
        for sizes in map(np.int32, awkward_routings(rng, m)):
            with jaxq.use_kernel(kernel):
                check(run(x, weights.qw, sizes, bias), x, weights, sizes, bias, activations)


def test_gradients_reach_the_bias_and_pass_the_quantization(rng):
    weights, sizes = random_weights(rng, (E, K, N)), ROUTINGS[0]
    x, bias, cotangent = (normal(rng, shape) for shape in ((M, K), (E, N), (M, N)))
    cotangent[-1] = np.nan  # That row is in no group.

    def loss(x, bias):
        return (multiply(x, weights.qw, sizes, bias, "int8") * cotangent).sum()

    of_x, of_bias = jax.jit(jax.grad(loss, (0, 1)))(x, bias)
    assert_ragged(of_x, cotangent, weights.dense.mT, sizes)
    expected = [float64(cotangent[rows]).sum(axis=0) for rows in groups_of(sizes, M)[:-1]]
    np.testing.assert_allclose(of_bias, expected, atol=1e-5)


def test_the_gradient_unpacks_one_expert_at_a_time():
    experts, k = 64, 2048
    operands = [
        jax.ShapeDtypeStruct((256, k), BF16),
        abstract_qarray((experts, k, k)),
        jax.ShapeDtypeStruct((experts,), np.int32),
        jax.ShapeDtypeStruct((experts, k), F32),
    ]
    gradient = jax.jit(jax.grad(lambda *operands: multiply(*operands, "int8").sum(), (0, 3)))
    assert gradient.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 2 * 4 * k * k


@pytest.mark.parametrize(
    "axes", [(0, None, 0, None), (None, None, None, 0), (0, 0, 0, None)], ids=str
)
def test_vmap(rng, axes):
    weights = [random_weights(rng, (E, K, N)) for _ in range(2)]
    qw = jax.tree.map(lambda *leaves: np.stack(leaves), *(one.qw for one in weights))
    x, bias = normal(rng, (2, M, K)), normal(rng, (2, E, N))
    pairs = zip(
        (x, qw, ROUTINGS, bias), (x[0], weights[0].qw, ROUTINGS[0], bias[0]), axes, strict=True
    )
    y = jax.jit(jax.vmap(multiply, axes))(
        *(first if a is None else both for both, first, a in pairs)
    )
    for call, own in enumerate(np.asarray(y)):
        of_x, of_weights, of_sizes, of_bias = (0 if axis is None else call for axis in axes)
        check(own, x[of_x], weights[of_weights], ROUTINGS[of_sizes], bias[of_bias])


@pytest.mark.parametrize(
    ("mode", "spec"), [(AUTO, ("data", "model")), (EXPLICIT, (None, "data", "model"))], ids=str
)
def test_a_mesh_adds_the_bias_once_and_shares_a_tokens_scale(rng, mode, spec):
    mesh, weights = make_mesh(mode), random_weights(rng, (E, K, N), Scheme("int8", -1))
    x, bias = random_x(rng, (M, K), F32), normal(rng, (E, N))
    run = jax.jit(functools.partial(multiply, activations="int8"))
    with jax.set_mesh(mesh):
        y = run(x, place(weights.qw, mesh, *spec), ROUTINGS[0], bias)
    check(y, x, weights, ROUTINGS[0], bias, "int8")


def test_bad_arguments(rng):
    operands = normal(rng, (M, K)), abstract_qarray((E, K, N)), ROUTINGS[0]
    with pytest.raises(ValueError, match=rf"bias has shape \(3, {N}\)"):
        jaxq.ragged_dot(*operands, bias=normal(rng, (3, N)))
    with pytest.raises(ValueError, match="cannot be used with int4 weights"):
        jaxq.ragged_dot(*operands, activations="int16")
