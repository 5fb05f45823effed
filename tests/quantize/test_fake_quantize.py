"""`fake_quantize`, and the NNX layers that train with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
from jaxq.nnx import Packed, pack_model, quantize_model
from oracle import assert_product, float64, normal, quantize_activations, weights_of

K, N = 160, 32


@pytest.mark.filterwarnings("ignore:these weights take")
@pytest.mark.parametrize("format", ["int4", "fp8", "int2", "int3", "lut4", "nvfp4", "sub1"])
def test_values_are_the_packed_ones_and_the_gradient_passes_through(rng, format):
    w, cotangent = normal(rng, (K, N)), normal(rng, (K, N))
    options = {"group_size": 32, "symmetric": False} if format == "int2" else {}

    @jax.jit
    def run(w):
        rounded, pull_back = jax.vjp(lambda w: jaxq.fake_quantize(w, format, **options), w)
        return rounded, pull_back(cotangent)[0]

    rounded, gradient = run(w)
    expected = weights_of(jaxq.quantize(w, format, **options)).dense
    np.testing.assert_allclose(rounded, expected, rtol=1e-6)
    np.testing.assert_array_equal(gradient, cotangent)


def test_shapes_dtypes_and_errors():
    w = jax.ShapeDtypeStruct((3, 2, K, N), jnp.bfloat16)
    result = jax.eval_shape(jax.vmap(lambda w: jaxq.fake_quantize(w, "sub1")), w)
    assert (result.shape, result.dtype) == (w.shape, w.dtype)
    with pytest.raises(ValueError, match="NaN"):
        jaxq.fake_quantize(np.full((K, N), np.nan, np.float32), "int4")
    with pytest.raises(ValueError, match="symmetric must be True"):
        jaxq.fake_quantize(np.ones((K, N), np.float32), "ternary", symmetric=False)


def host_init(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(len(shape)).normal(size=shape), dtype)


def test_a_trainable_layer_rounds_weights_and_activations(rng):
    inits = {"kernel_init": host_init, "bias_init": host_init, "precision": "highest"}
    model = nnx.Einsum("a...b,abn->n...", (5, 32, N), (N,), rngs=nnx.Rngs(0), **inits)
    latent = quantize_model(model, "int4", activations="int8", trainable=True)
    assert isinstance(latent.kernel, nnx.Param)
    packed = pack_model(latent)
    assert isinstance(packed.kernel, Packed)
    x = normal(rng, (5, 8, 32))

    @nnx.jit
    def run(latent, packed):
        return latent(x), packed(x), nnx.grad(lambda layer: layer(x).sum())(latent)

    *outputs, grads = run(latent, packed)
    rows = quantize_activations(x.transpose(1, 0, 2).reshape(8, K), "int8", 128)
    weights = weights_of(packed.kernel.matrix).dense
    for y in outputs:
        assert_product(y.T, rows, weights, model.bias[...])
    gradient = grads["kernel"][...].reshape(K, N)
    assert_product(gradient, rows.T, np.ones((8, N)))


def test_trainable_linear_and_experts_pack_to_the_same_outputs(rng):
    options = {"trainable": True, "use_bias": True, "kernel_init": host_init, "rngs": nnx.Rngs(0)}
    model = nnx.Dict(
        dense=jaxq.nnx.Linear(K, N, "ternary", **options),
        experts=jaxq.nnx.Experts(2, K, N, "int8", **options),
    )
    packed, x = pack_model(model), normal(rng, (8, K))
    assert isinstance(model.dense.kernel, nnx.Param)
    assert list(nnx.state(packed, nnx.Param)["dense"]) == ["bias"]
    dense, experts = (weights_of(layer.kernel.matrix).dense for layer in packed.values())
    for version in (model, packed):
        with jax.default_matmul_precision("highest"):
            y, z = nnx.jit(lambda m: (m.dense(x), m.experts(x, np.int32([3, 5]))))(version)
        assert_product(y, x, dense)
        assert_product(z[:3], x[:3], experts[0])
        assert_product(z[3:], x[3:], experts[1])
    assert np.unique(np.abs(float64(dense[:128, 0]))).size == 2


def test_misuse_is_refused():
    layer = nnx.eval_shape(lambda: nnx.Linear(K, N, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="no trainable quantized layer"):
        pack_model(layer)
    with pytest.raises(ValueError, match="cannot go with trainable"):
        quantize_model(layer, "int4", trainable=True, calibration=[])
    latent = quantize_model(layer, "ternary", trainable=True)
    with pytest.raises(ValueError, match="needs size 160 on the input's axis -1"):
        nnx.eval_shape(lambda layer: layer(jnp.zeros((2, N))), latent)
    assert quantize_model(latent, "int8").kernel.matrix.format == "int8"
