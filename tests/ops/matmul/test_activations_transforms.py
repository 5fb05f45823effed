"""Quantized activations and an integer x under vmap, scan and differentiation."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    F32,
    INT8,
    Call,
    Scheme,
    assert_product,
    float64,
    normal,
    random_weights,
    random_x,
)

K, N = 100, 40


def scaled(x, qw, bias, x_scale):
    return jaxq.matmul(x, qw, bias, x_scale=x_scale)


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("per_token", [False, True])
def test_vmap_over_any_operands(rng, stack, per_token):
    weights = random_weights(rng, (3, *stack, K, N), Scheme("int8", 64))
    x, bias = random_x(rng, (3, *stack, 4, K), INT8), normal(rng, (3, *stack, N))
    x_scale = rng.uniform(0.01, 0.02, x.shape[:-1] if per_token else 3).astype(F32)
    choices = [axes for axes in itertools.product([0, None], repeat=4) if 0 in axes]

    def first_unless_mapped(operands, axes):
        pairs = zip(operands, axes, strict=True)
        return [jax.tree.map(lambda a: a[0], o) if axis is None else o for o, axis in pairs]

    host = x, jax.device_get(weights.qw), bias, x_scale
    run = jax.jit(
        lambda arguments: [
            jax.vmap(scaled, axes)(*a) for axes, a in zip(choices, arguments, strict=True)
        ]
    )
    results = jax.device_get(run([first_unless_mapped(host, axes) for axes in choices]))
    for axes, y in zip(choices, results, strict=True):
        for index in range(3):
            i, j, b, s = (0 if axis is None else index for axis in axes)
            values = x[i] * float64(x_scale[s])[..., None]
            assert_product(y[index], values, weights.dense[j], bias[b][..., None, :], str(axes))


def test_vmap_over_later_axes_and_nested(rng):
    weights = random_weights(rng, (K, N), Scheme("int8", -1))
    x, x_scale = random_x(rng, (2, 3, K), INT8), rng.uniform(1, 2, (2, 3)).astype(F32)

    @jax.jit
    def run(x, qw, x_scale):
        inner = jax.vmap(scaled, (0, None, None, 0))
        later = jax.vmap(scaled, (1, None, None, 1), 1)
        return jax.vmap(inner, (0, None, None, 0))(x, qw, None, x_scale), later(
            x, qw, None, x_scale
        )

    for y in run(x, weights.qw, x_scale):
        assert Call(x, weights, x_scale=x_scale).mismatch(y) is None


@pytest.mark.parametrize(("format", "activations"), [("int4", "int4"), ("fp8", "fp8")])
def test_vmap_and_scan_keep_the_activations(rng, format, activations):
    weights, bias = random_weights(rng, (3, K, N), Scheme(format)), normal(rng, (3, N))
    x = random_x(rng, (3, 4, K), F32)
    multiply = functools.partial(jaxq.matmul, activations=activations)

    @jax.jit
    def run(x, qw, bias):
        per_token = jax.vmap(multiply, (0, None, 0))
        biases = jax.numpy.broadcast_to(bias[:, None], (3, 4, N))
        scanned = jax.lax.map(lambda layer: multiply(*layer), (x, qw, bias))
        return scanned, jax.vmap(multiply)(x, qw, bias), jax.vmap(per_token)(x, qw, biases)

    for y in run(x, weights.qw, bias):
        assert Call(x, weights, bias, activations=activations).mismatch(y) is None


@pytest.mark.parametrize(
    ("format", "activations", "dtype"), [("int4", "int4", F32), ("fp8", "fp8", BF16)]
)
def test_derivatives_pass_straight_through(rng, format, activations, dtype):
    weights, bias = random_weights(rng, (K, N), Scheme(format)), normal(rng, N)
    x, x_dot, cotangent = (normal(rng, (5, width), dtype) for width in (K, K, N))

    @jax.jit
    def run(x, qw, bias):
        y, y_dot = jax.jvp(lambda x: jaxq.matmul(x, qw, bias, activations), (x,), (x_dot,))
        _, pull_back = jax.vjp(lambda x, bias: jaxq.matmul(x, qw, bias, activations), x, bias)
        return y, y_dot, *pull_back(cotangent)

    y, y_dot, x_bar, bias_bar = run(x, weights.qw, bias)
    assert Call(x, weights, bias, activations=activations).mismatch(y) is None
    assert_product(y_dot, x_dot, weights.dense)
    assert_product(x_bar, cotangent, weights.dense.T)
    assert_product(bias_bar, np.ones(5, F32), float64(cotangent))


@pytest.mark.parametrize("shape", [(), (5,), (5, 1)])
def test_gradients_reach_x_scale_and_the_bias(rng, shape):
    weights, x, cotangent = (
        random_weights(rng, (K, N)),
        random_x(rng, (5, K), INT8),
        normal(rng, (5, N)),
    )
    grad = jax.grad(
        lambda *operands: (scaled(*operands) * cotangent).sum(), (0, 2, 3), allow_int=True
    )
    _, bias_bar, scale_bar = jax.jit(grad)(x, weights.qw, normal(rng, N), np.full(shape, 0.5, F32))
    terms = (x @ weights.dense * cotangent).reshape(scale_bar.size, -1)
    assert scale_bar.shape == shape
    assert_product(scale_bar.reshape(-1), np.ones(terms.shape[1], F32), terms.T)
    assert_product(bias_bar, np.ones(5, F32), float64(cotangent))


def test_quantization_is_not_linear(rng):
    multiply = functools.partial(jaxq.matmul, qw=random_weights(rng, (K, N)).qw, activations="int8")
    with pytest.raises(NotImplementedError, match="quantized activations"):
        jax.linear_transpose(multiply, normal(rng, K))(normal(rng, N))
