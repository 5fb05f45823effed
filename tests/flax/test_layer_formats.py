"""The formats with leaves of their own, a table of levels or scales of a byte, in every layer."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization

import jaxq
import jaxq.linen
from jaxq._src.quantize import pieces
from jaxq.nnx import Experts, add_lora, merge_lora, pack_model, quantize_model
from oracle import Scheme, assert_product, float64, normal, weights_of

K, N = 80, 32
SCHEMES = [Scheme("lut4", 32), Scheme("nvfp4", 16)]
in_each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def linear(w):
    init = {"kernel_init": lambda *_: jnp.asarray(w), "rngs": nnx.Rngs(0)}
    return nnx.Linear(*w.shape, use_bias=False, **init)


def assert_same(tree, other):
    assert jax.tree.structure(tree) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, tree, other)


@in_each_scheme
def test_nnx_layers_compute_save_and_train(rng, scheme, tmp_path):
    w, x, ids = normal(rng, (K, N)), normal(rng, (4, K)), np.array([3, -1])
    embed = nnx.Embed(N, K, embedding_init=lambda *_: jnp.asarray(w.T), rngs=nnx.Rngs(0))
    model, options = nnx.Dict(up=linear(w), embed=embed), scheme._asdict()
    small = quantize_model(model, **options, embeddings=options)
    qw = jaxq.quantize(w, **options)
    dense = weights_of(qw).dense
    small.experts = Experts.from_weights(jaxq.stack([qw, qw]))

    @nnx.jit
    def run(m):
        return m.embed(ids), m.up(x), m.embed.attend(x), m.experts(x, jnp.array([1, 3]))

    rows, *products = run(small)
    np.testing.assert_allclose(rows, dense.T[ids], rtol=1e-6)
    for y in products:
        assert_product(y, x, dense)

    jaxq.save(tmp_path / "model", small)
    for restored in (jaxq.load(tmp_path / "model", like=small), pickle.loads(pickle.dumps(small))):
        assert_same(nnx.state(restored), nnx.state(small))

    latent = quantize_model(model.up, **options, trainable=True)
    assert_same(pack_model(latent).kernel.matrix, qw)
    with jax.default_matmul_precision("highest"):
        y, pull_back = jax.vjp(lambda layer: layer(x), latent)
        assert_product(y, x, dense)
        assert_product(pull_back(y)[0].kernel[...], x.T, float64(y))


@in_each_scheme
def test_linen_layers_compute_and_serialize(rng, scheme):
    w, x = normal(rng, (K, N)), normal(rng, (4, K))
    model, variables = jaxq.linen.quantize_model(
        nn.Dense(N, use_bias=False), {"params": {"kernel": w}}, scheme.format, x
    )
    own = jaxq.linen.Dense(N, use_bias=False, **scheme._asdict())
    blank = jax.eval_shape(own.init, jax.random.key(0), x)
    restored = serialization.from_bytes(blank, serialization.to_bytes(variables))
    dense = weights_of(jaxq.quantize(w, **scheme._asdict())).dense
    for y in (model.apply(variables, x), own.apply(restored, x)):
        assert_product(y, x, dense)


@in_each_scheme
def test_merging_keeps_updates_of_every_size(rng, scheme):
    small = quantize_model(linear(normal(rng, (K, N))), **scheme._asdict())
    tuned, dense = add_lora(small, 4, rngs=nnx.Rngs(0)), weights_of(small.kernel.matrix).dense
    a, b = normal(rng, (K, 4)), normal(rng, (4, N)) / 2
    tuned.lora_a.set_value(jnp.asarray(a))
    for size in (0, 0.03, 1):
        tuned.lora_b.set_value(jnp.asarray(size * b))
        change, update = weights_of(merge_lora(tuned).kernel.matrix).dense - dense, size * a @ b
        if size == 0:
            assert not change.any()
            continue
        assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.2)
        assert np.linalg.norm(change - update) < 0.1 * np.linalg.norm(dense + update)


def test_a_matrix_of_several_pieces_is_packed_as_it_was_trained(rng, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 64 * 16)
    w = normal(rng, (64, 40)) * rng.uniform(0.1, 3, (64, 1)).astype(np.float32)
    latent = quantize_model(linear(w), "lut4", trainable=True)
    with jax.default_matmul_precision("highest"):
        trained = latent(np.eye(64, dtype=np.float32))
    np.testing.assert_allclose(pack_model(latent).kernel.dequantize(), trained, rtol=1e-6)
