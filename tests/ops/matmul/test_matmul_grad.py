"""Derivatives of `matmul` with respect to x and the bias."""

import jax
import numpy as np
import pytest

import jaxq
from code_products import FLOAT_ONLY_SCHEMES
from jaxq._src.ops.matmul import pieces
from oracle import (
    BF16,
    DTYPES,
    F16,
    F32,
    FEW_SCHEMES,
    LOW_BIT_SCHEMES,
    MANY_TOKENS,
    SUB1,
    Scheme,
    abstract_qarray,
    assert_product,
    normal,
    random_weights,
)

K, N = 150, 70


@jax.jit
def pull_back(x, qw, bias, cotangent):
    return jax.vjp(lambda x, bias: jaxq.matmul(x, qw, bias), x, bias)[1](cotangent)


@pytest.mark.parametrize("scheme", [*FEW_SCHEMES, *LOW_BIT_SCHEMES], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vjp(rng, scheme, dtype):
    weights, cotangent = random_weights(rng, (K, N), scheme), normal(rng, (5, N), dtype)
    x_bar, bias_bar = pull_back(normal(rng, (5, K), dtype), weights.qw, normal(rng, N), cotangent)
    assert (x_bar.dtype, bias_bar.dtype) == (dtype, F32)
    assert_product(x_bar, cotangent, weights.dense.T)
    assert_product(bias_bar, np.ones(5, F32), cotangent.astype(np.float64))


def test_vjp_of_the_other_formats_under_vmap(rng):
    stacks = [random_weights(rng, (2, K, N), scheme) for scheme in FLOAT_ONLY_SCHEMES]
    x, cotangent = normal(rng, (2, 5, K)), normal(rng, (2, 5, N))
    mapped = jax.vmap(lambda x, qw, cotangent: pull_back(x, qw, None, cotangent)[0])
    results = jax.jit(lambda qws: [mapped(x, qw, cotangent) for qw in qws])([w.qw for w in stacks])
    for x_bar, weights in zip(results, stacks, strict=True):
        assert_product(x_bar, cotangent, weights.dense.mT)


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        (Scheme("int4", 32, False), (70, 421)),
        (Scheme("lut4"), (2, 70, 384)),
        (Scheme("int8", -1), (700, 21)),
        (SUB1, (70, 421)),
    ],
    ids=str,
)
def test_vjp_in_pieces(rng, monkeypatch, scheme, shape):
    monkeypatch.setattr(pieces, "PIECE_BYTES", dict.fromkeys(pieces.PIECE_BYTES, 4 * 70 * 128))
    *stack, k, n = shape
    weights, cotangent = random_weights(rng, shape, scheme), normal(rng, (*stack, 5, n))
    x_bar, _ = pull_back(normal(rng, (*stack, 5, k)), weights.qw, None, cotangent)
    assert_product(x_bar, cotangent, weights.dense.mT)


@pytest.mark.parametrize(
    ("stack", "batch"), [((), ()), ((), (0,)), ((), (2, MANY_TOKENS)), ((3,), (3, 4))]
)
def test_vjp_with_leading_axes(rng, stack, batch):
    weights, cotangent = random_weights(rng, (*stack, K, N)), normal(rng, (*batch, N), BF16)
    x, bias = normal(rng, (*batch, K), BF16), normal(rng, N)
    x_bar, bias_bar = pull_back(x, weights.qw, bias, cotangent)
    assert_product(x_bar, cotangent, weights.dense.mT)
    tokens = cotangent.reshape(-1, N).astype(np.float64)
    assert_product(bias_bar, np.ones(len(tokens), F32), tokens)


@pytest.mark.parametrize(("magnitude", "cotangent_magnitude"), [(1e-8, 1e4), (1e6, 1e-3)])
def test_float16_vjp_with_tiny_and_huge_weights(rng, magnitude, cotangent_magnitude):
    weights = random_weights(rng, (K, N), magnitude=magnitude)
    cotangent = (rng.uniform(-1, 1, (5, N)) * cotangent_magnitude).astype(F16)
    x_bar, _ = pull_back(normal(rng, (5, K), F16), weights.qw, None, cotangent)
    assert_product(x_bar, cotangent, weights.dense.T)


def test_jvp(rng):
    weights = random_weights(rng, (K, N))
    primals, tangents = ((normal(rng, (5, K)), normal(rng, N)) for _ in range(2))

    @jax.jit
    def push_forward(qw, primals, tangents):
        return jax.jvp(lambda x, bias: jaxq.matmul(x, qw, bias), primals, tangents)

    y, y_dot = push_forward(weights.qw, primals, tangents)
    assert_product(y, primals[0], weights.dense, primals[1])
    assert_product(y_dot, tangents[0], weights.dense, tangents[1])


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians(rng, jacobian):
    weights = random_weights(rng, (K, N))
    by_x, by_bias = jax.jit(jacobian(jaxq.matmul, (0, 2)))(
        normal(rng, K), weights.qw, normal(rng, N)
    )
    assert_product(by_x, np.eye(N, dtype=F32), weights.dense.T)
    np.testing.assert_array_equal(by_bias, np.eye(N))


def test_hessian(rng):
    weights = random_weights(rng, (K, N))
    hessian = jax.jit(jax.hessian(lambda x, qw: ((x @ qw) ** 2).sum() / 2))
    assert_product(hessian(normal(rng, K), weights.qw), weights.dense, weights.dense.T)


def test_eager_grad_and_remat(rng):
    weights, x, cotangent = random_weights(rng, (K, N)), normal(rng, (5, K)), normal(rng, (5, N))

    def loss(x, qw):
        return ((x @ qw) * cotangent).sum()

    for function in (loss, jax.checkpoint(loss)):
        assert_product(jax.grad(function)(x, weights.qw), cotangent, weights.dense.T)


def test_grad_of_vmap_over_weights(rng):
    weights, cotangent = random_weights(rng, (3, K, N)), normal(rng, (3, 5, N))
    grad = jax.grad(lambda x, qw: (jax.vmap(jaxq.matmul)(x, qw) * cotangent).sum())
    assert_product(jax.jit(grad)(normal(rng, (3, 5, K)), weights.qw), cotangent, weights.dense.mT)


def test_weights_are_frozen(rng):
    grad = jax.grad(lambda qw, x: (x @ qw).sum(), allow_int=True)
    qw_bar = jax.device_get(jax.jit(grad)(random_weights(rng, (K, N)).qw, normal(rng, (5, K))))
    assert not qw_bar.channel_scales.any()
    assert not qw_bar.group_scales.any()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's pieces are larger")
def test_the_gradient_of_a_small_layer_holds_little_of_its_float_matrix():
    x, qw = np.ones((8, 2048), np.float32), abstract_qarray((2048, 4096))
    program = jax.jit(jax.grad(lambda x, qw: ((x @ qw) ** 2).sum())).lower(x, qw).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * qw.size / 4
