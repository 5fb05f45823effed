"""`jaxq.nnx.Experts`, and the mixture-of-experts example."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import moe
from expert_cases import random_call, random_layer
from jaxq.nnx import Experts, Packed
from oracle import BF16, F32, float64, normal, random_weights, weights_of
from ragged_cases import SCHEMES, assert_ragged, groups_of

SHAPE = E, K, N = 4, 64, 32  # The example's first stack too: quantizing a new shape compiles.
SIZES = np.int32([3, 0, 5, 2])
call = nnx.jit(lambda layer, *operands: layer(*operands))


def test_random_init(rng):
    layer = Experts(*SHAPE, "int8", use_bias=True, bias_init=jax.random.normal, rngs=nnx.Rngs(0))
    assert (layer.kernel.matrix.format, layer.kernel.shape) == ("int8", SHAPE)
    assert isinstance(layer.kernel, Packed)
    assert list(nnx.state(layer, nnx.Param)) == ["bias"]
    dense, x = weights_of(layer.kernel.matrix).dense, normal(rng, (12, K))
    assert dense.std() == pytest.approx(K**-0.5, rel=0.1)
    assert_ragged(call(layer, x, SIZES), x, dense, SIZES, np.asarray(layer.bias[...]))


def test_from_floats(rng):
    w = normal(rng, SHAPE, BF16)
    layer = Experts.from_weights(w, "int8", group_size=32)
    assert (layer.kernel.matrix.format, layer.kernel.matrix.group_size) == ("int8", 32)
    error = weights_of(layer.kernel.matrix).dense - float64(w)
    assert np.abs(error).max() < np.abs(float64(w)).max() / 127
    assert layer.bias is None
    assert (layer.num_experts, layer.in_features, layer.out_features) == SHAPE
    for dtype in (BF16, F32):
        assert jax.eval_shape(layer, normal(rng, (12, K), dtype), SIZES).dtype == dtype


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_from_a_qarray(rng, scheme):
    weights, x = random_weights(rng, SHAPE, scheme), normal(rng, (12, K), BF16)
    y = call(Experts.from_weights(weights.qw, dtype=BF16), x, SIZES)
    assert y.dtype == BF16
    assert_ragged(y, x, weights.dense, SIZES)


def test_sub1_from_floats(rng):
    w = rng.choice(np.float32([-0.5, 0, 2]), (2, 600, 8), p=[0.05, 0.9, 0.05])
    x, sizes = normal(rng, (12, 600)), np.int32([5, 7])
    assert_ragged(call(Experts.from_weights(w, "sub1"), x, sizes), x, float64(w), sizes)


def test_gradients_reach_the_input_and_the_bias(rng):
    weights, bias = random_weights(rng, SHAPE), normal(rng, (E, N))
    x, cotangent = normal(rng, (12, K)), normal(rng, (12, N))
    grad = nnx.grad(lambda layer, x: (layer(x, SIZES) * cotangent).sum(), argnums=(0, 1))
    of_layer, of_x = nnx.jit(grad)(Experts.from_weights(weights.qw, bias=bias), x)
    assert list(of_layer) == ["bias"]
    expected = [float64(cotangent[rows]).sum(axis=0) for rows in groups_of(SIZES, 12)[:-1]]
    np.testing.assert_allclose(of_layer["bias"][...], expected, atol=1e-5)
    assert_ragged(of_x, cotangent, weights.dense.mT, SIZES)


def test_a_stack_of_layers(rng):
    weights, x = random_weights(rng, (2, *SHAPE)), normal(rng, (12, K))
    layers = nnx.vmap(lambda qw: Experts.from_weights(qw, dtype=F32))(weights.qw)
    with pytest.raises(ValueError, match=r"nnx\.scan"):
        layers(x, SIZES)
    y = nnx.scan(lambda layer: layer(x, SIZES), in_axes=0, out_axes=0)(layers)
    for actual, dense in zip(np.asarray(y), weights.dense, strict=True):
        assert_ragged(actual, x, dense, SIZES)


def test_abstract_layer():
    layer = nnx.eval_shape(lambda: Experts(128, 2048, 1536, rngs=nnx.Rngs(0)))
    assert layer.kernel.matrix.shape == (128, 2048, 1536)


def test_packed_experts_load_into_a_trainable_layer(rng, tmp_path):
    packed = Experts.from_weights(random_weights(rng, SHAPE).qw)
    jaxq.save(tmp_path / "file", packed)
    like = nnx.eval_shape(lambda: Experts(*SHAPE, trainable=True, rngs=nnx.Rngs(0)))
    loaded, x = jaxq.load(tmp_path / "file", like=like), normal(rng, (12, K))
    assert isinstance(loaded.kernel, Packed)
    assert_ragged(call(loaded, x, SIZES), x, weights_of(packed.kernel.matrix).dense, SIZES)


@pytest.mark.parametrize("kind", ["packed", "adapted"])
def test_a_whole_mixture(rng, kind):
    layer = random_layer(rng, (E, K, 32, N), apart=True, bias=F32, gate="gelu", activations="int8")
    pairs = zip(*layer.arrays, strict=True)
    layers = nnx.List([Experts.from_weights(qw, bias=b, activations="int8") for qw, b in pairs])
    if kind == "adapted":  # A new adapter adds nothing.
        layers = jaxq.nnx.add_lora(layers, rank=2, rngs=nnx.Rngs(0))
    operands = random_call(rng, layer, (2, 3), 2, F32)

    @jax.jit
    def run(layers):
        gate, up, down = layers
        return jaxq.nnx.expert_mlp(*operands, (gate, up), down, gate="gelu")

    assert ("jaxq_expert_mlp" in str(run.trace(layers).jaxpr)) == (kind == "packed")
    layer.check(run(layers), *operands)
    with pytest.raises(TypeError, match="must be Experts, got QArray"):
        jaxq.nnx.expert_mlp(*operands, *layer.arrays[0][1:])


def test_bad_arguments(rng):
    qw, rngs = random_weights(rng, SHAPE).qw, nnx.Rngs(0)
    for make, message in [
        (lambda: Experts(0, K, N, rngs=rngs), "must be positive"),
        (lambda: Experts(*SHAPE, "int7", rngs=rngs), "int7"),
        (lambda: Experts(*SHAPE, kernel_init=lambda *_: np.ones(3), rngs=rngs), "kernel_init"),
        (lambda: Experts.from_weights(np.ones((K, N), F32)), r"\[E, in, out\]"),
        (lambda: Experts.from_weights(np.full(SHAPE, np.nan, F32)), "NaN or Inf"),
        (lambda: Experts.from_weights(qw, "int8"), "already QArray"),
        (lambda: Experts.from_weights(qw, group_size=64), "already QArray"),
        (lambda: Experts.from_weights(qw, bias=np.ones(N, F32)), r"needs \(4, 32\)"),
        (lambda: Experts.from_weights(qw)(jnp.ones((5, K)), SIZES[:3]), "4 experts"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_the_example_block_against_float64(rng):
    block = moe.quantize_experts(moe.MixtureOfExperts(K, N // 2, E, 2, nnx.Rngs(0)), "int8")
    router = float64(block.router.kernel[...])
    first, second = (weights_of(p.kernel.matrix).dense for p in (block.gate_and_up, block.down))
    x = normal(rng, (2, 5, K))
    expected = np.zeros(x.shape)
    for token in np.ndindex(2, 5):
        scores = x[token] @ router
        chosen = np.argsort(scores)[-2:]
        for expert in chosen:
            gate, up = np.split(x[token] @ first[expert], 2)
            share = np.exp(scores[expert]) / np.exp(scores[chosen]).sum()
            expected[token] += share * (gate / (1 + np.exp(-gate)) * up) @ second[expert]
    with jax.default_matmul_precision("highest"):
        error = np.linalg.norm(float64(call(block, x)) - expected)
    assert error < 2e-3 * np.linalg.norm(expected)  # Two products, each within 1e-3.


def test_the_example_runs(capsys):
    moe.main(["--format=int8", f"--experts={E}", f"--width={K}", f"--hidden={N // 2}"])
    (error,) = re.findall(r"int8: .* MB, relative error (\S+)", capsys.readouterr().out)
    assert 0 < float(error) < 0.03
