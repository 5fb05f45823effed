"""The layers in int2, ternary and sub1, and what `quantize_model` says about those formats."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq.nnx
from jaxq.nnx import quantize_model
from oracle import F32, assert_product, normal, sparse_weights

K, N = 384, 48
LOW_BIT_FORMATS = ["int2", "ternary", "sub1"]


def constant(values):
    return lambda key, shape, dtype: jnp.asarray(values, dtype)


def linear(w):
    return nnx.Linear(K, N, kernel_init=constant(w), use_bias=False, rngs=nnx.Rngs(0))


def on_every_grid(rng, shape=(K, N), share_of_zeros=0.885):
    return (sparse_weights(rng, shape, share_of_zeros=share_of_zeros).codes / 8).astype(F32)


@pytest.mark.parametrize("format", LOW_BIT_FORMATS)
def test_weights_on_the_grid_are_kept_without_a_warning(rng, format):
    w, x, ids = on_every_grid(rng), normal(rng, (3, K)), np.array([5, 0, -1])
    embed = nnx.Embed(N, K, embedding_init=constant(w.T), rngs=nnx.Rngs(0))
    small = quantize_model(nnx.Dict(up=linear(w), embed=embed), format, embeddings=format)
    small.own = jaxq.nnx.Linear(K, N, format, kernel_init=constant(w), rngs=nnx.Rngs(0))
    assert small.up.kernel.matrix.format == small.embed.embedding.matrix.format == format

    @nnx.jit
    def run(model, x):
        return model.embed(ids), [model.up(x), model.embed.attend(x), model.own(x)]

    rows, results = run(small, x)
    np.testing.assert_array_equal(rows, w.T[ids])
    for y in results:
        assert_product(y, x, w)


@pytest.mark.parametrize("format", LOW_BIT_FORMATS)
def test_ordinary_weights_give_one_warning(rng, format):
    layers = [linear(w) for w in (normal(rng, (K, N)), on_every_grid(rng), normal(rng, (K, N)))]
    with pytest.warns(UserWarning, match="2 bits or fewer ruins it.* 2 of the layers") as caught:
        quantize_model(nnx.List(layers), format)
    (warning,) = caught
    assert warning.filename == __file__


def test_a_rule_can_bring_the_warning(rng):
    model = nnx.Dict(up=linear(normal(rng, (K, N))))
    with pytest.warns(UserWarning, match=r"those of up changed by 4\d%"):
        quantize_model(model, "int8", rules={"up": "ternary"})


def test_dense_sub1_layers_give_one_warning_with_both_sizes(rng):
    w = on_every_grid(rng, share_of_zeros=0.3)
    with pytest.warns(UserWarning, match="^sub1 .* 2 of the .* in sub1 but .* ternary") as caught:
        quantize_model(nnx.List([linear(w), linear(w)]), "sub1")
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="in sub1 but .* in ternary"):
        jaxq.nnx.Linear(K, N, "sub1", kernel_init=constant(w), rngs=nnx.Rngs(0))


def test_abstract_models_are_not_rounded_and_cannot_be_sub1():
    model = nnx.eval_shape(lambda: linear(np.ones((K, N))))
    assert quantize_model(model, "ternary").kernel.matrix.shape == (K, N)
    with pytest.raises(TypeError, match="sub1 needs concrete weights"):
        quantize_model(model, "sub1")


def test_scan_over_stacked_sub1_layers(rng):
    w, x = on_every_grid(rng, (3, K, N)), normal(rng, (2, K))
    layers = quantize_model(nnx.vmap(linear)(w), "sub1")
    assert_product(nnx.scan(lambda layer: layer(x), in_axes=0, out_axes=0)(layers), x, w)
