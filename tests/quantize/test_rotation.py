"""`rotate=True` keeps what weights mean, and spreads their outliers and those of their inputs."""

import jax
import numpy as np
import pytest

import jaxq
import meshes
import oracle
from jaxq._src.quantize import pieces

K, N = 64, 64


def product(w, x):
    return x @ w


def relative_error(actual, exact):
    return np.linalg.norm(oracle.float64(actual) - exact) / np.linalg.norm(exact)


def test_the_codes_are_those_of_the_weights_times_a_hadamard_matrix(rng, monkeypatch):
    w = oracle.normal(rng, (K, N))
    leaf = jaxq.pack(product, w, w, format="int8", rotate=True)
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(K)] for i in range(K)]) / 8
    rotated = hadamard @ (np.asarray(leaf.matrix.transform.signs)[:, None] * oracle.float64(w))
    codes, scales, _ = leaf.matrix.storage.unpack(leaf.matrix)
    assert relative_error(oracle.float64(codes) * oracle.float64(scales), rotated) < 0.01
    assert relative_error(leaf.dequantize(), w) < 0.01
    assert "int8, rotated" in str(jaxq.report(product, leaf, w))

    placed = meshes.place(w, meshes.make_mesh(meshes.EXPLICIT), None, "model")
    sharded = jaxq.pack(product, placed, w, format="int8", rotate=True)
    assert relative_error(sharded.dequantize(), w) < 0.01
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", K * N - 1)
    in_pieces = jaxq.pack(product, w, w, format="int8", rotate=True)
    assert relative_error(in_pieces.dequantize(), w) < 0.01


def test_an_outlier_among_the_inputs_no_longer_coarsens_the_others(rng):
    w, x = oracle.normal(rng, (K, N)), oracle.normal(rng, (256, K))
    x[:, 5] *= 50
    w[5] /= 50

    def error(**options):
        leaf = jaxq.pack(product, w, x, format="int8", activations="int8", **options)
        return relative_error(jax.jit(jaxq.accelerate(product))(leaf, x), oracle.float64(x) @ w)

    assert error(rotate=True) < 0.7 * error()


def test_rules_inherit_it_but_tables_do_not():
    def fn(p, ids):
        return p["table"][ids] @ p["a"] @ p["b"] @ p["c"]

    params = {name: jax.ShapeDtypeStruct((K, N), np.float32) for name in ("table", "a", "b", "c")}
    small = jaxq.pack(
        fn, params, np.arange(3), rotate=True, rules={"b": "int8", "c": {"rotate": False}}
    )
    assert [name for name, leaf in small.items() if leaf.scheme.rotate] == ["a", "b"]


def test_what_cannot_be_rotated_is_refused():
    w = np.ones((K + 1, N), np.float32)
    for options in ({}, {"calibration": [w.T]}):
        with pytest.raises(ValueError, match="has 65 inputs, but rotate needs a multiple of 4"):
            jaxq.pack(product, w, w.T, rotate=True, **options)
    with pytest.raises(ValueError, match="rotate must be False"):
        jaxq.pack(product, w, w.T, rotate=True, trainable=True)
