"""`Scales`: gradients with respect to scales and levels, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
import oracle

K, N, GROUP = 64, 16, 32


def assert_close(actual, expected, tolerance=1e-5):
    assert np.linalg.norm(oracle.float64(actual) - expected) < tolerance * np.linalg.norm(expected)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def parts(rng):
    """lut4's indices, scales and levels, for two matrices."""
    scales = (1e-3 + rng.random((2, K // GROUP, N)) / 100).astype(np.float16)
    levels = np.tile(np.linspace(-1, 1, 16, dtype=np.float32) ** 3, (2, 1))
    return rng.integers(16, size=(2, K, N), dtype=np.int8), scales, levels


def packed(indices, scales, levels):
    return jaxq.from_codes(indices, scales, "lut4", group_size=GROUP, levels=levels)


def weights(indices, scales, levels):
    codes = np.stack([oracle.float64(own)[i] for own, i in zip(levels, indices, strict=True)])
    return codes * oracle.float64(scales).repeat(GROUP, axis=1)


def ragged(w, x):
    return jax.lax.ragged_dot(x.reshape(-1, K), w, jnp.array([3, 3])).reshape(2, 3, N)


@pytest.mark.parametrize("fn", [lambda w, x: jaxq.matmul(x, w), jaxq.accelerate(ragged)])
def test_the_gradients(rng, parts, fn):
    qw, x, cotangent = packed(*parts), oracle.normal(rng, (2, 3, K)), oracle.normal(rng, (2, 3, N))
    gradient = jax.jit(jax.grad(lambda s, x: (fn(s.attach(qw), x) * cotangent).sum(), (0, 1)))
    of_scales, of_x = gradient(jaxq.Scales.of(qw), x)
    (found,), (indices, scales, _) = of_scales.changes.values(), parts
    of_weights = oracle.float64(x).mT @ cotangent
    of_groups = (of_weights * weights(*parts)).reshape(2, -1, GROUP, N).sum(axis=2)
    of_codes = of_weights * scales.repeat(GROUP, axis=1)
    of_levels = np.stack([(of_codes * (indices == i)).sum(axis=(1, 2)) for i in range(16)], axis=1)
    assert_close(found.groups, of_groups)
    assert_close(found.channels, of_groups.sum(axis=1))
    assert_close(found.levels, of_levels / 16)
    assert_close(of_x, cotangent @ weights(*parts).mT)


def test_merged_scales_mean_what_attached_ones_do(rng, parts):
    qw = packed(*parts)
    tree = {"w": qw, "twin": qw, "bias": np.ones(3)}
    scales = jax.tree.map(lambda zeros: oracle.normal(rng, zeros.shape) / 10, jaxq.Scales.of(tree))
    ((channels, groups, levels),) = scales.changes.values()
    expected = weights(
        parts[0], parts[1] * np.exp(channels[:, None] + groups), parts[2] + levels / 16
    )
    merged = scales.merge(tree)
    assert merged["w"] is merged["twin"]
    assert merged["w"].codes is qw.codes
    assert_close(jaxq.dequantize(merged["w"]), expected, 2**-11)
    rows = jax.jit(jaxq.accelerate(lambda p: p["w"][1].T[jnp.array([5, 2])]))(scales.attach(tree))
    assert_close(rows, expected[1].T[[5, 2]])


def test_a_rotated_nnx_layer_with_rounded_activations(rng):
    layer = nnx.Linear(K, 64, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    small = jaxq.nnx.quantize_model(layer, "int8", activations="int8", rotate=True)
    x, scales = oracle.normal(rng, (3, K)), jaxq.Scales.of(small)
    products = oracle.float64(small(x)) - 1
    (found,) = jax.jit(jax.grad(lambda s: s.attach(small)(x).sum()))(scales).changes.values()
    assert found.groups is None
    assert_close(found.channels, products.sum(axis=0), 1e-3)


def test_the_wrong_tree_is_refused(parts):
    qw = packed(*parts)
    scales = jaxq.Scales.of([qw])
    with pytest.raises(ValueError, match="no packed leaf"):
        jaxq.Scales.of([np.ones(3)])
    with pytest.raises(ValueError, match="for 1 packed leaves, and not for 2"):
        scales.attach([qw, qw])
    with pytest.raises(ValueError, match="were made for another"):
        scales.merge([qw[0]])
    with pytest.raises(TypeError, match="has trainable scales attached"):
        jaxq.ragged_dot(np.ones((2, K), np.float32), scales.attach([qw])[0], np.array([1, 1]))
