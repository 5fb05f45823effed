"""A QArray is indexed, transposed and joined as its float array is, or says what to write."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq._src.array.transform import InputTransform
from oracle import Scheme, abstract_qarray, assert_product, normal, random_weights

K, N = 70, 40
KINDS = [Scheme(symmetric=False), Scheme("ternary"), Scheme("sub1", -1)]
each_kind = pytest.mark.parametrize("scheme", KINDS, ids=lambda scheme: scheme.format)


def assert_holds(qw, dense):
    assert qw.shape == dense.shape
    np.testing.assert_allclose(jaxq.dequantize(qw), dense, rtol=1e-6)


@each_kind
def test_indexing_is_numpys(rng, scheme):
    weights = random_weights(rng, (2, 3, K, N), scheme)
    at, mask = np.s_, np.arange(N) % 3 == 0
    for key in [
        *(at[-1], at[:, 1], at[1, ::-1], at[None, 0, 2], at[[1, 0, 1], [0, 2, 2], :K]),
        *(at[0, 1, :, 16:32], at[0, 1, ..., 32:], at[1, :, :, 30:2:-2], at[..., mask]),
        at[..., [-1, 3, 3]],
    ]:
        assert_holds(weights.qw[key], weights.dense[key])
    x = normal(rng, (2, K))
    assert_product(x @ weights.qw[1, 2, :, 5:22], x, weights.dense[1, 2, :, 5:22])


@each_kind
def test_traced_indices(rng, scheme):
    weights, x = random_weights(rng, (3, K, N), scheme), normal(rng, (2, K))
    on_host, channels = jax.device_get(weights.qw), np.array([39, -2, 0])
    y = jax.jit(lambda i, channels: x @ on_host[i][:, channels])(-2, channels)
    assert_product(y, x, weights.dense[1][:, channels])
    assert_holds(jax.jit(lambda qw: qw[1:, :, 16:32])(weights.qw), weights.dense[1:, :, 16:32])


def test_length_iteration_and_reshape(rng):
    weights = random_weights(rng, (6, K, N), KINDS[0])
    qw = weights.qw
    assert (len(qw), qw.size, qw.dtype) == (6, 6 * K * N, np.float32)
    for matrix, dense in zip(qw, weights.dense, strict=True):
        assert_holds(matrix, dense)
    assert_holds(qw.reshape(2, -1, K, N), weights.dense.reshape(2, 3, K, N))
    assert qw[:1].reshape((K, -1)).shape == (K, N)


@each_kind
def test_concatenate(rng, scheme):
    parts = [random_weights(rng, (2, K, n), scheme) for n in (16, 21, 21)]
    for chosen, axis in ((parts[:2], -1), (parts, 2), (parts[1:], 0)):
        joined = jaxq.concatenate([part.qw for part in chosen], axis)
        dense, x = np.concatenate([part.dense for part in chosen], axis), normal(rng, (2, K))
        assert_holds(joined, dense)
        assert_product(x @ joined, x, dense)


@pytest.mark.parametrize("format", ["int5", "lut4", "nvfp4"])
def test_slices_join_again(rng, format):
    weights = random_weights(rng, (2, K, N), Scheme(format, 16))
    qw = weights.qw[1]
    assert_holds(jaxq.concatenate([qw[:, 7:], qw[:, :7]]), np.roll(weights.dense[1], -7, axis=1))


def test_tables_may_differ_in_a_stack_but_not_in_a_matrix(rng):
    parts = [random_weights(rng, (K, N), Scheme("lut4")) for _ in range(2)]
    assert_holds(jaxq.stack([part.qw for part in parts]), np.stack([part.dense for part in parts]))
    with pytest.raises(ValueError, match="table of levels"):
        jaxq.concatenate([part.qw for part in parts])


def test_a_transform_follows_slices_and_must_match_to_join(rng):
    weights, order = random_weights(rng, (K, N), KINDS[0]), rng.permutation(K).astype(np.int32)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(jnp.asarray(order)))
    assert_holds(jaxq.concatenate([qw[:, :7], qw[:, 7:]]), weights.dense[np.argsort(order)])
    other = dataclasses.replace(qw, transform=InputTransform(jnp.asarray(order[::-1])))
    with pytest.raises(ValueError, match="the same input transform"):
        jaxq.concatenate([qw, other])


def test_transposes(rng):
    weights, x, y = (
        random_weights(rng, (2, K, N), KINDS[0]),
        normal(rng, (3, K)),
        normal(rng, (3, N)),
    )
    qw, dense = weights.qw[0], weights.dense[0]
    assert (qw.T.shape, qw.T.T, weights.qw.mT.shape) == ((N, K), qw, (2, N, K))
    assert_product((qw.T @ x.T).T, x, dense)
    assert_product(jax.jit(lambda w: w[16:] @ x[0])(qw.T), x[0], dense[:, 16:])
    assert_product((weights.qw.mT @ x.T).mT, x, weights.dense)
    assert_product(y[0] @ qw.T, y[0], dense.T)
    assert_product(jnp.asarray(y) @ weights.qw.mT, y, weights.dense.swapaxes(1, 2))


X = np.ones((2, K), np.float32)
MISUSES = {
    "einsum": (lambda qw: jnp.einsum("mk,ekn->emn", X, qw), r"jaxq\.matmul"),
    "dot": (lambda qw: jnp.dot(X, qw[0]), r"jaxq\.matmul"),
    "jnp.matmul": (lambda qw: jnp.matmul(X, qw), r"jaxq\.matmul"),
    "jnp.concatenate": (lambda qw: jnp.concatenate([qw, qw]), r"jaxq\.concatenate"),
    "np.asarray": (np.asarray, r"jaxq\.dequantize"),
    "jnp.asarray": (jnp.asarray, r"jaxq\.dequantize"),
    "astype": (lambda qw: qw.astype(jnp.bfloat16), r"jaxq\.dequantize\(qw, dtype\)"),
    "times": (lambda qw: 2 * qw, "no arithmetic"),
    "plus": (lambda qw: jnp.ones(N) + qw, "no arithmetic"),
    "rows": (lambda qw: qw[0, :64], "along K"),
    "iterate rows": (lambda qw: list(qw[0]), "only a stack"),
    "one channel": (lambda qw: qw[..., 3], r"i : i \+ 1"),
    "no channel": (lambda qw: qw[..., N:], "no channel"),
    "paired": (lambda qw: qw[0, :, [1, 2]], "two steps"),
    "past the stack": (lambda qw: qw[3], "out of bounds"),
    "past N": (lambda qw: qw[..., [N]], "out of bounds"),
    "too many": (lambda qw: qw[0, :, :, 0], "too many"),
    "last axis": (lambda qw: qw[..., None], "new axis"),
    "reshape": (lambda qw: qw.reshape(-1, N), "only the stack's axes"),
    "T of a stack": (lambda qw: qw.T, r"\.mT"),
    "T as qw": (lambda qw: jaxq.matmul(X, qw.mT), r"pass its \.mT"),
    "T's size": (lambda qw: qw.mT @ X, f"needs {K} along axis -2"),
    "join K": (lambda qw: jaxq.concatenate([qw, qw], 1), "add their products"),
    "join unlike": (lambda qw: jaxq.concatenate([qw, qw[1:]]), "but for axis -1"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_says_what_to_write(name):
    misuse, advice = MISUSES[name]
    with pytest.raises((TypeError, ValueError, IndexError), match=advice):
        jax.eval_shape(misuse, abstract_qarray((3, K, N)))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("transpose", r"qw\.mT"), ("max", "dequantize"), ("at", "concatenate"), ("nope", "'nope'")],
)
def test_a_missing_attribute_says_what_to_write(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(abstract_qarray((64, 16)), name)
