"""`matmul` in loops, where buffers are reused and a GPU replays a graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from oracle import (
    BF16,
    F32,
    FEW_SCHEMES,
    LOW_BIT_SCHEMES,
    MANY_TOKENS,
    assert_product,
    normal,
    random_weights,
    weights_of,
)


def through_layers(x, stack):
    """The last layer's result, and every layer's."""
    return jax.lax.scan(lambda x, qw: (x @ qw,) * 2, x, stack)


def assert_chain(x, results, matrices):
    for y, w in zip(results, matrices, strict=True):
        assert_product(y, x, w)
        x = y


@pytest.mark.parametrize("scheme", [*FEW_SCHEMES, *LOW_BIT_SCHEMES], ids=str)
@pytest.mark.parametrize("m", [3, MANY_TOKENS])
def test_scan_over_stacked_weights(rng, scheme, m):
    weights, x = random_weights(rng, (4, 150, 150), scheme), normal(rng, (m, 150), BF16)
    _, results = jax.jit(through_layers)(x, weights.qw)
    assert_chain(x, np.asarray(results), weights.dense)


def test_grad_through_a_scan(rng):
    weights, cotangent = random_weights(rng, (2, 150, 150)), normal(rng, (3, 150))
    grad = jax.grad(lambda x, stack: (through_layers(x, stack)[0] * cotangent).sum())
    x_bar = jax.jit(grad)(normal(rng, (3, 150)), weights.qw)
    assert_product(x_bar, cotangent, (weights.dense[0] @ weights.dense[1]).T)


@pytest.mark.parametrize(("m", "width"), [(1, 2048), (16, 2048), (5, 333)])
def test_replay_over_dirty_memory(rng, m, width):
    # XLA captures a CUDA graph only from a run of several kernels.
    layers = [random_weights(rng, (width, width), scheme) for scheme in FEW_SCHEMES] * 2

    @jax.jit
    def run(inputs, qws):
        def chain(x):
            return [x := x @ qw for qw in qws]

        return jax.lax.map(chain, inputs)

    for _ in range(3):
        inputs = normal(rng, (4, m, width), BF16)
        inputs[::2] = np.nan  # Fills every buffer with NaN before the passes that are checked.
        results = jax.device_get(run(inputs, [layer.qw for layer in layers]))
        for step in (1, 3):
            assert_chain(inputs[step], [y[step] for y in results], [w.dense for w in layers])


def test_weights_written_just_before_the_matmul(rng):
    # A kernel that starts early must not read codes that the kernel before it is still writing.
    weights = random_weights(rng, (6, 2048, 1024))
    x = normal(rng, (4, 2048), BF16)

    @jax.jit
    def run(x, codes, scales):
        return jax.lax.map(lambda layer: x @ jaxq.from_codes(*layer, "int4"), (codes, scales))

    assert_product(run(x, weights.codes, weights.scales), x, weights.dense)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_weights_quantized_in_the_same_loop(rng, format):
    @jax.jit
    def run(x, stack):
        def layer(w):
            qw = jaxq.quantize(w, format)
            return jaxq.matmul(x, qw, out_dtype=jnp.float32), qw

        return jax.lax.map(layer, stack)

    x = normal(rng, (4, 512), BF16)
    y, qw = run(x, normal(rng, (3, 512, 256), F32))
    assert_product(y, x, weights_of(qw).dense)
