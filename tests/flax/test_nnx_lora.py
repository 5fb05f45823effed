"""Adapters on packed layers: what they compute, training, saving, merging and memory."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
from jaxq._src.array.transform import InputTransform
from jaxq.nnx import Experts, Packed, add_lora, merge_lora, quantize_model, set_weights
from oracle import SUB1, Scheme, assert_product, float64, normal, random_weights, weights_of

K, N, RANK = 128, 32, 4


def packed_layer(weights, build=None):
    layer = nnx.eval_shape(build or (lambda: nnx.Linear(K, N, use_bias=False, rngs=nnx.Rngs(0))))
    set_weights(layer, weights.qw)
    return layer


def set_adapter(rng, layer, size):
    """Gives the update in float64, with entries of about `size`."""
    layer.lora_a.set_value(jnp.asarray(normal(rng, layer.lora_a.shape)))
    b = normal(rng, layer.lora_b.shape) * np.float32(size / RANK**0.5 / layer.lora_scale)
    layer.lora_b.set_value(jnp.asarray(b))
    return layer.lora_scale * float64(layer.lora_a[...]) @ float64(b)


def test_every_kind_of_layer_adds_its_update(rng):
    one, two = random_weights(rng, (K, N)), random_weights(rng, (2, K, N))
    rngs = nnx.Rngs
    model = nnx.Dict(
        general=packed_layer(
            one,
            lambda: nnx.LinearGeneral((8, 16), (4, 8), axis=(1, 2), use_bias=False, rngs=rngs(0)),
        ),
        einsum=packed_layer(two, lambda: nnx.Einsum("etk,nek->ten", (N, 2, K), rngs=rngs(0))),
        embed=packed_layer(one, lambda: nnx.Embed(N, K, rngs=rngs(0))),
        experts=Experts.from_weights(two.qw),
    )
    assert "embed" not in nnx.state(add_lora(model, RANK, rngs=rngs(0)), nnx.LoRAParam)
    tuned = add_lora(model, RANK, alpha=8, layers="*", rngs=rngs(0))
    assert (tuned.embed.lora_scale, float64(tuned.embed.lora_b[...]).any()) == (2, False)
    assert not nnx.state(model, nnx.LoRAParam)
    w = {
        name: (two if layer.lora_a.ndim == 3 else one).dense + set_adapter(rng, layer, 0.1)
        for name, layer in tuned.items()
    }
    x = normal(rng, (2, 8, K))

    @nnx.jit
    def run(m):
        embed = m.embed(jnp.arange(N)), m.embed.attend(x[0])
        experts = m.experts(x.reshape(16, K), np.int32([8, 8]))
        return m.general(x[0].reshape(8, 8, 16)), m.einsum(x), *embed, experts

    with jax.default_matmul_precision("highest"):
        general, einsum, rows, logits, experts = jax.device_get(run(tuned))
    assert_product(general.reshape(8, N), x[0], w["general"])
    assert_product(einsum.swapaxes(0, 1), x, w["einsum"])
    np.testing.assert_allclose(rows, w["embed"].T, atol=1e-6)
    assert_product(logits, x[0], w["embed"])
    assert_product(experts.reshape(2, 8, N), x, w["experts"])


def test_optax_trains_the_adapters_alone_and_they_can_be_saved(rng, tmp_path):
    optax = pytest.importorskip("optax")
    weights = random_weights(rng, (K, N))
    small = packed_layer(weights)
    tuned = add_lora(small, RANK, rngs=nnx.Rngs(0))
    x = normal(rng, (64, K))
    target = np.float32(x @ (weights.dense + 0.05 * normal(rng, (K, 2)) @ normal(rng, (2, N))))
    optimizer = nnx.Optimizer(tuned, optax.adam(0.02), wrt=nnx.LoRAParam)

    def loss(model):
        return jnp.square(model(x) - target).mean()

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        assert set(grads) == {"lora_a", "lora_b"}
        optimizer.update(model, grads)
        return value

    losses = [float(step(tuned, optimizer)) for _ in range(100)]
    assert losses[-1] < losses[0] / 100
    jax.tree.map(np.testing.assert_array_equal, tuned.kernel.matrix, weights.qw)

    path = tmp_path / "adapters.safetensors"
    jaxq.save(path, nnx.state(tuned, nnx.LoRAParam))
    assert path.stat().st_size < 4 * RANK * (K + N) + 1024
    fresh = add_lora(small, RANK, rngs=nnx.Rngs(1))
    nnx.update(fresh, jaxq.load(path, like=nnx.state(fresh, nnx.LoRAParam)))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(fresh), nnx.state(tuned))

    merged = merge_lora(tuned, "int8")
    assert list(nnx.state(merged)) == ["kernel"]
    assert np.square(x @ weights_of(merged.kernel.matrix).dense - target).mean() < losses[0] / 50


def through_a_model_file(tuned, fresh, path):
    jaxq.save(path, tuned)
    return jaxq.load(path, like=fresh)


def through_a_file_into_a_float_model(tuned, fresh, path):
    jaxq.save(path, tuned)
    blank = nnx.eval_shape(lambda: nnx.Linear(K, N, use_bias=False, rngs=nnx.Rngs(0)))
    return jaxq.load(path, like=nnx.Sequential(blank))


def through_a_file_of_adapters(tuned, fresh, path):
    jaxq.save(path, nnx.state(tuned, nnx.LoRAParam))
    nnx.update(fresh, jaxq.load(path, like=nnx.state(fresh, nnx.LoRAParam)))
    return fresh


def through_a_file_without_like(tuned, fresh, path):
    jaxq.save(path, nnx.state(tuned, nnx.LoRAParam))
    nnx.update(fresh, jaxq.load(path))
    return fresh


def through_a_pickled_state(tuned, fresh, path):
    nnx.update(fresh, pickle.loads(pickle.dumps(nnx.state(tuned, nnx.LoRAParam))))
    return fresh


def through_a_pickle(tuned, fresh, path):
    return pickle.loads(pickle.dumps(tuned))


@pytest.mark.parametrize(("saved", "other"), [(12, None), (None, 12)])
@pytest.mark.parametrize(
    "round_trip",
    [
        through_a_model_file,
        through_a_file_into_a_float_model,
        through_a_file_of_adapters,
        through_a_file_without_like,
        through_a_pickled_state,
        through_a_pickle,
    ],
)
def test_alpha_is_saved(rng, tmp_path, round_trip, saved, other):
    weights, x = random_weights(rng, (K, N)), normal(rng, (8, K))
    small = nnx.Sequential(packed_layer(weights))
    tuned, fresh = (add_lora(small, RANK, alpha=a, rngs=nnx.Rngs(0)) for a in (saved, other))
    update = set_adapter(rng, tuned.layers[0], 0.1)
    restored = round_trip(tuned, fresh, tmp_path / "lora.safetensors")
    assert restored.layers[0].lora_scale == (saved or RANK) / RANK
    with jax.default_matmul_precision("highest"):
        assert_product(restored(x), x, weights.dense + update)


@pytest.mark.parametrize("scheme", [Scheme("int4", 32, False), Scheme("fp8", -1)], ids=str)
def test_merging_keeps_updates_of_every_size(rng, scheme):
    w = jaxq.quantize(normal(rng, (K, N)), **scheme._asdict())
    weights = weights_of(w)
    tuned = add_lora(packed_layer(weights), RANK, rngs=nnx.Rngs(0))
    rounding = {"int4": 0.1, "fp8": 0.03}[scheme.format]  # The format's relative error.
    for size in (0, rounding / 4, 1):
        update = set_adapter(rng, tuned, size)
        merged = merge_lora(tuned).kernel
        assert merged.scheme == tuned.kernel.scheme
        change = weights_of(merged.matrix).dense - weights.dense
        if size == 0:
            assert not change.any()
            continue
        assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.2)
        assert np.linalg.norm(change - update) < rounding * np.linalg.norm(weights.dense + update)


def test_merging_a_stack_with_an_input_transform(rng):
    order = np.stack([rng.permutation(K) for _ in range(2)]).astype(np.int32)
    weights = random_weights(rng, (2, K, N), Scheme("int8", -1))
    qw = dataclasses.replace(weights.qw, transform=InputTransform(jnp.asarray(order)))
    tuned = add_lora(Experts.from_weights(qw), RANK, rngs=nnx.Rngs(0))
    update = np.take_along_axis(set_adapter(rng, tuned, 0.1), order[..., None], axis=1)
    kernel = merge_lora(tuned, {"activations": "int8"}).kernel
    merged = kernel.matrix
    assert kernel.activations == "int8"
    np.testing.assert_array_equal(merged.transform.permutation, order)
    error = weights_of(dataclasses.replace(merged, transform=None)).dense - weights.dense - update
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(update)


def test_sub1_takes_an_adapter(rng):
    weights = random_weights(rng, (K, N), SUB1)
    tuned = add_lora(packed_layer(weights), RANK, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(weights_of(merge_lora(tuned).kernel.matrix).dense, weights.dense)
    x, update = normal(rng, (8, K)), set_adapter(rng, tuned, 0.1)
    with jax.default_matmul_precision("highest"):
        assert_product(nnx.jit(lambda layer: layer(x))(tuned), x, weights.dense + update)


def test_misuse_is_refused(rng):
    rngs, small = nnx.Rngs(0), nnx.Dict(up=packed_layer(random_weights(rng, (K, N))))
    with pytest.raises(ValueError, match="call quantize_model first"):
        add_lora(nnx.eval_shape(lambda: nnx.Linear(K, N, rngs=nnx.Rngs(0))), rngs=rngs)
    with pytest.raises(ValueError, match="rank must be a positive integer"):
        add_lora(small, 0, rngs=rngs)
    with pytest.raises(ValueError, match=r"layers\['down'\] matches no packed layer"):
        add_lora(small, layers=["up", "down"], rngs=rngs)
    with pytest.raises(ValueError, match="selects no layer"):
        add_lora(small, layers=[], rngs=rngs)
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        add_lora(small, rngs=0)
    with pytest.raises(ValueError, match="no adapter to merge"):
        merge_lora(small)
    tuned = add_lora(small, RANK, rngs=rngs)
    with pytest.raises(ValueError, match="'up' has an adapter already"):
        add_lora(tuned, rngs=rngs)
    set_adapter(rng, tuned.up, np.nan)
    with pytest.raises(ValueError, match="adapter of layer 'up' holds NaN"):
        merge_lora(tuned)


@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scan"])
def test_the_backward_pass_keeps_no_float_weights(scanned):
    width, depth = 8192, 8

    def layer(_=None):
        return nnx.Linear(width, width, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def build():
        model = (
            nnx.vmap(layer)(jnp.arange(depth)) if scanned else nnx.List(map(layer, range(depth)))
        )
        return add_lora(quantize_model(model, "int4"), rngs=nnx.Rngs(0))

    graphdef, packed, trained = nnx.split(nnx.eval_shape(build), Packed, ...)

    def loss(trained, packed, x):
        model = nnx.merge(graphdef, packed, trained)
        if scanned:
            x = jax.lax.scan(lambda x, layer: (jnp.tanh(layer(x)), None), x, model)[0]
        else:
            for one in model:
                x = jnp.tanh(one(x))
        return x.astype(jnp.float32).sum()

    x = jax.ShapeDtypeStruct((64, width), jnp.bfloat16)
    compiled = jax.jit(jax.grad(loss)).lower(trained, packed, x).compile()
    matrix_bytes = width * width * (4 if jax.default_backend() == "cpu" else 2)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * matrix_bytes
