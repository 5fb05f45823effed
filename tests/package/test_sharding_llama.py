"""The Llama example, tensor-parallel."""

import jax
import numpy as np
import pytest

import jaxq.nnx
import meshes
from decoding import Sampling, decode, prefill
from llama import build_llama
from llama_config import Config
from oracle import F32, Scheme, float64, random_weights, tolerance
from parallel import make_mesh, shard_model

# The attention's output, of 192 features, cannot be split over four devices.
CONFIG = Config(256, 64, 256, layers=1, heads=6, kv_heads=2, head_dim=32, tied_head=True)


def quantized_llama(rng):
    model = build_llama(CONFIG, lambda _, shape: np.ones(shape), F32)
    layer = model.layers[0]
    for linear in (layer.qkv, layer.out, layer.gate_up, layer.down):
        jaxq.nnx.set_weights(linear, random_weights(rng, linear.kernel.shape, magnitude=0.3).qw)
    jaxq.nnx.set_weights(model.embed, random_weights(rng, (64, 256), Scheme("int8", -1)).qw)
    return jax.device_put(model)


def test_same_logits_and_tokens_without_gathering_weights(rng):
    meshes.make_mesh(meshes.AUTO)  # Skips where there are too few devices.
    mesh, small = make_mesh(4), quantized_llama(rng)
    parallel = shard_model(small, mesh)
    layer = parallel.layers[0]
    meshes.assert_sharded(layer.down.kernel.matrix, mesh, "model")
    for packed in (
        layer.qkv.kernel,
        layer.gate_up.kernel,
        layer.out.kernel,
        parallel.embed.embedding,
    ):
        meshes.assert_sharded(packed.matrix, mesh, None, "model")

    prompt, sampling, key = rng.integers(256, size=(2, 3)), Sampling(4), jax.random.key(0)
    generated = decode(parallel, prefill(parallel, prompt, sampling, key), sampling, key).tokens
    tokens = np.hstack([prompt, generated])
    logits, collectives = meshes.run(lambda model: model(tokens), parallel)
    expected = float64(jax.jit(lambda model: model(tokens))(small))
    assert np.linalg.norm(logits - expected) <= tolerance(F32) * np.linalg.norm(expected)
    assert {dtype for kind, dtype in collectives if kind != "all-reduce"} <= {"f32"}
    np.testing.assert_array_equal(generated, expected[:, 2:-1].argmax(axis=-1))


def test_too_large_a_mesh():
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES"):
        make_mesh(jax.device_count() + 1)
