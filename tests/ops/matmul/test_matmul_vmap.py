"""`matmul` under `jax.vmap`."""

import itertools

import jax
import numpy as np
import pytest

import jaxq
from oracle import BF16, F32, MANY_TOKENS, Scheme, assert_product, normal, random_weights

K, N = 100, 40
WITH_ZEROS = Scheme(symmetric=False)


@pytest.mark.parametrize("m", [2, MANY_TOKENS])
@pytest.mark.parametrize("in_axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_any_arguments_mapped(rng, in_axes, m):
    x_batch, stack, bias_batch = (() if axis is None else (3,) for axis in in_axes)
    x, bias = normal(rng, (*x_batch, m, K), BF16), normal(rng, (*bias_batch, N))
    weights = random_weights(rng, (*stack, K, N), WITH_ZEROS)
    y = jax.jit(jax.vmap(jaxq.matmul, in_axes))(x, weights.qw, bias)
    assert y.dtype == BF16
    assert_product(y, x, weights.dense, bias[..., None, :])


@pytest.mark.parametrize("axis", [1, 2])
def test_inner_axes_mapped(rng, axis):
    weights, x, bias = random_weights(rng, (K, N)), normal(rng, (3, 2, K)), normal(rng, (3, N))
    multiply = jax.jit(jax.vmap(jaxq.matmul, (axis, None, 1)))
    y = multiply(np.moveaxis(x, 0, axis), weights.qw, bias.T)
    assert_product(y, x, weights.dense, bias[:, None])


@pytest.mark.parametrize("batch", [(5,), (0,), (2, 3)])
def test_activations_take_one_kernel_call(rng, batch):
    weights, x = random_weights(rng, (K, N)), normal(rng, (*batch, K))
    multiply = jaxq.matmul
    for _ in batch:
        multiply = jax.vmap(multiply, (0, None))
    lowered = jax.jit(multiply).lower(x, weights.qw)
    assert lowered.as_text().count("custom_call @jaxq_matmul") == (1 if x.size else 0)
    assert "while" not in lowered.as_text()
    assert "x128xui32>) -> tensor" not in lowered.as_text()  # Nothing reshapes or copies the codes.
    assert_product(jax.jit(multiply)(x, weights.qw), x, weights.dense)


def test_nested_over_activations_and_weights(rng):
    weights, x = random_weights(rng, (3, K, N), WITH_ZEROS), normal(rng, (5, 2, K))
    over_x = jax.vmap(jax.vmap(jaxq.matmul, (None, 0)), (0, None))
    over_weights = jax.vmap(jax.vmap(jaxq.matmul, (0, None)), (None, 0), out_axes=1)
    for multiply in (over_x, over_weights):
        assert_product(jax.jit(multiply)(x, weights.qw), x[:, None], weights.dense)


def test_nested_over_two_stack_axes(rng):
    weights, x = random_weights(rng, (2, 3, K, N)), normal(rng, (3, 2, 4, K))
    y = jax.jit(jax.vmap(jax.vmap(jaxq.matmul), (0, 1)))(x, weights.qw)
    assert_product(y, x, weights.dense.swapaxes(0, 1))


def test_activations_and_bias_mapped_over_a_stack(rng):
    weights = random_weights(rng, (3, K, N))
    x, bias = normal(rng, (5, 3, 2, K)), normal(rng, (5, 3, N))
    y = jax.jit(jax.vmap(jaxq.matmul, (0, None, 0)))(x, weights.qw, bias)
    assert y.dtype == F32
    assert_product(y, x, weights.dense, bias[:, :, None])
