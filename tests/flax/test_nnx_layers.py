"""Each quantized layer against the Flax layer that holds its dequantized weights."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
from jaxq._src.flax.nnx.layers import QUANTIZED
from jaxq._src.ops.contraction import einsum_folding
from jaxq.nnx import Experts, Linear, Packed, quantize_model
from oracle import Call, weights_of

# Every kernel here folds to matrices [K, N], so that few programs are compiled.
K, N = 48, 20


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def host_init(key, shape, dtype):
    return normal(*shape, dtype=dtype)


def build(kind, *args, **kwargs):
    return kind(*args, kernel_init=host_init, bias_init=host_init, rngs=nnx.Rngs(0), **kwargs)


def dequantized(layer, small):
    """A copy of the float `layer` that holds the weights of `small`."""
    twin = nnx.clone(layer)
    for (_, weights), (_, packed) in zip(
        *(nnx.to_flat_state(nnx.state(model)) for model in (twin, small)), strict=True
    ):
        if isinstance(packed, Packed):
            rounded = jax.jit(lambda kernel: kernel.dequantize())(packed.get_value())
            assert relative_error(rounded, weights.get_value()) < 0.15
            weights.set_value(rounded)
    return twin


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= (1e-5 if jax.default_backend() == "cpu" else 1e-3)


def assert_same_function(small, twin, x, call=lambda layer, x: layer(x)):
    with jax.default_matmul_precision("highest"):
        actual, expected = nnx.jit(lambda *layers: [call(m, x) for m in layers])(small, twin)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)


@pytest.fixture(scope="module")
def linear():
    return build(Linear, K, N)


@pytest.fixture(scope="module")
def embeds():
    layer = nnx.Embed(N, K, embedding_init=host_init, rngs=nnx.Rngs(0))
    small = quantize_model(layer, "int4")
    return small, dequantized(layer, small)


def test_linear_matches_float64(linear):
    x, w = normal(2, 8, K), np.asarray(jaxq.dequantize(linear.kernel.matrix), np.float64)
    assert relative_error(w, normal(K, N)) < 0.15
    assert_close(linear(x), x @ w + np.asarray(linear.bias[...]))


def test_linear_takes_the_options_of_quantize():
    layer = nnx.eval_shape(
        lambda: Linear(K, N, "int8", group_size=32, symmetric=False, rngs=nnx.Rngs(0))
    )
    assert repr(layer.kernel.matrix) == "QArray(int8[48, 20], groups of 32, with zeros)"


def test_bias_is_fused(linear):
    equations = jax.make_jaxpr(linear)(normal(3, K)).eqns
    assert [e.primitive.name for e in equations].count("jaxq_matmul") == 1
    assert not any(e.primitive.name == "add" for e in equations)


def test_gradients_reach_the_input_and_bias_only(linear):
    x, cotangent = normal(16, K), normal(16, N)
    grad = nnx.grad(lambda layer, x: (layer(x) * cotangent).sum(), argnums=(0, 1))
    layer_grads, x_grad = nnx.jit(grad)(linear, x)
    assert list(layer_grads) == ["bias"]
    assert_close(layer_grads["bias"][...], cotangent.sum(0, np.float64))
    assert_close(x_grad, cotangent @ np.asarray(linear.kernel.dequantize(), np.float64).T)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"param_dtype": jnp.bfloat16},
        {"dtype": jnp.float16},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
        {"preferred_element_type": jnp.bfloat16},
        {"preferred_element_type": jnp.bfloat16, "use_bias": False},
    ],
)
def test_dtypes_follow_flax(options):
    layer = nnx.eval_shape(lambda: nnx.Linear(K, N, rngs=nnx.Rngs(0), **options))
    small = quantize_model(layer, "int4")
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8):
        for shape in ((K,), (0, K), (2, 3, K)):
            x = jax.ShapeDtypeStruct(shape, dtype)
            actual, expected = (jax.eval_shape(lambda m, x: m(x), m, x) for m in (small, layer))
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize(
    ("options", "x_shape"),
    [
        ({"axis": (-1, 0)}, (6, 5, 3, 8)),
        ({"axis": (1, -1), "batch_axis": {0: 2}}, (2, 6, 7, 8)),
    ],
)
def test_linear_general(options, x_shape):
    layer = build(nnx.LinearGeneral, (6, 8), (4, 5), **options)
    small = quantize_model(layer, "int4")
    assert_same_function(small, dequantized(layer, small), normal(*x_shape))


@pytest.mark.parametrize(
    ("equation", "kernel_shape", "bias_shape", "x_shape"),
    [
        ("a...b, hbga -> g...h", (4, 8, 5, 6), (5, 4), (6, 3, 5, 8)),
        ("tek,nke->nte", (N, K, 2), (N, 2), (7, 2, K)),
    ],
)
def test_einsum(equation, kernel_shape, bias_shape, x_shape):
    layer = build(nnx.Einsum, equation, kernel_shape, bias_shape)
    small = quantize_model(layer, "int4")
    assert_same_function(small, dequantized(layer, small), normal(*x_shape))


@pytest.mark.parametrize(
    "equation",
    ["ab,ab->ab", "a,bc->abc", "ab,bb->a", "tk,kn->n", "tk,kn->t", "tab,ab->t", "...k,k...->..."],
)
def test_einsums_that_are_not_matmuls(equation):
    assert einsum_folding(equation, (4, 4)) is None


def test_einsum_string_given_at_the_call():
    layer = build(nnx.Einsum, "tk,kn->tn", (K, N))
    small = quantize_model(layer, "int4")
    twin = dequantized(layer, small)
    assert_same_function(small, twin, normal(K, 4, 4), lambda m, x: m(x, "dab,df->bfa"))
    with pytest.warns(UserWarning, match="rebuilds it in float"):
        assert_same_function(small, twin, normal(8, N), lambda m, x: m(x, "tn,kn->tk"))


def test_attention_decodes_with_its_cache():
    layer = build(nnx.MultiHeadAttention, 4, K, N, decode=True)
    layer.init_cache((8, 3, K))
    small = quantize_model(layer, "int8")
    assert len(nnx.to_flat_state(nnx.state(small, Packed))) == 4

    def decode(attention, tokens):
        step = nnx.scan(lambda m, x: (m, m(x)), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        return step(attention, tokens)[1]

    assert_same_function(small, dequantized(layer, small), normal(3, 8, 1, K) / K, decode)
    assert (small.cache_index[...], layer.cache_index[...]) == (3, 0)


@pytest.mark.parametrize(
    "ids",
    [
        np.array([[0, N - 1, -1, -N], [N, -N - 1, 2**31 - 1, -(2**31)]], np.int32),
        np.array([3, 255], np.uint8),
        np.array([3, 2**31 - 1], np.uint32),
    ],
)
def test_embed_looks_up_as_flax_does(embeds, ids):
    actual, expected = nnx.jit(lambda layers, ids: [m(ids) for m in layers])(embeds, ids)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_embed_of_one_row_ignores_the_ids():
    layer = nnx.Embed(1, K, embedding_init=host_init, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    rows = quantize_model(layer, "int8")(np.array([0, 5]))
    assert rows.dtype == jnp.bfloat16
    assert relative_error(rows, np.tile(normal(1, K), (2, 1))) < 0.02


def test_embed_attends_from_the_same_copy(embeds):
    small, twin = embeds
    assert repr(small.embedding.matrix) == "QArray(int8[48, 20], per channel)"
    assert_same_function(small, twin, normal(2, 8, K), lambda m, x: m.attend(x))


def test_reading_the_kernel_works_and_names_the_cure(embeds):
    reads = [
        lambda w, x: x @ w.T,
        lambda w, x: x @ w[...].T,
        lambda w, x: x @ w.get_value().T,
        lambda w, x: jnp.einsum("tk,nk->tn", x, w),
        lambda w, x: (x[:, :N] @ w)[:, :N],
        lambda w, x: x @ (2 * w).T,
    ]

    def read_all(layer, x):
        return jnp.stack([read(layer.embedding, jnp.asarray(x)) for read in reads])

    small, twin = embeds
    with pytest.warns(UserWarning, match=r"embed\.attend.*embeddings=None"):
        assert_same_function(small, twin, normal(8, K), read_all)
    assert (small.embedding.shape, small.embedding.dtype) == ((N, K), jnp.float32)
    with pytest.raises(AttributeError, match="rules="):
        _ = small.embedding.at
    with pytest.raises(TypeError, match="cannot be written"):
        small.embedding[...] = normal(N, K)


def test_bad_input(linear, embeds):
    with pytest.raises(ValueError, match=r"input has shape \(3, 20\).*needs sizes \(48,\)"):
        linear(normal(3, N))
    with pytest.raises(ValueError, match="must be an integer"):
        embeds[0](normal(3))
    with pytest.raises(ValueError, match="format must be one of"):
        build(Linear, K, N, "int7")
    with pytest.raises(ValueError, match="must be positive"):
        build(Linear, 0, N)
    overwritten = nnx.clone(linear)
    overwritten.kernel.set_value(normal(K, N))
    with pytest.raises(TypeError, match="load float weights into the float model"):
        overwritten(normal(3, K))


@pytest.mark.parametrize(("format", "activations"), [("int4", "int4"), ("fp8", "fp8")])
def test_every_layer_quantizes_its_input(format, activations):
    floats = nnx.Dict(
        general=build(nnx.LinearGeneral, K, N),
        einsum=build(nnx.Einsum, "mk,kn->mn", (K, N), (N,)),
        embed=nnx.Embed(N, K, embedding_init=host_init, rngs=nnx.Rngs(0)),
    )
    head = {"activations": activations}
    small = quantize_model(floats, format, activations=activations, embeddings=head)
    small.linear = build(Linear, K, N, format, activations=activations)
    layers, x = [small.linear, small.general, small.einsum], normal(5, K)

    @nnx.jit
    def run(layers, embed):
        return [layer(x) for layer in layers], embed.attend(x), embed(jnp.arange(N))

    results, logits, rows = run(layers, small.embed)
    for layer, y in zip(layers, results, strict=True):
        weights, bias = weights_of(layer.kernel.matrix), np.asarray(layer.bias[...])
        assert Call(x, weights, bias, activations=activations).mismatch(y) is None
    table = weights_of(small.embed.embedding.matrix)
    assert Call(x, table, activations=activations).mismatch(logits) is None
    assert_close(rows, table.dense.T)


def test_linear_refuses_an_invalid_pair():
    with pytest.raises(ValueError, match="activations='fp8' cannot be used with int8 weights"):
        Linear(K, N, "int8", activations="fp8", rngs=nnx.Rngs(0))


def test_layers_take_the_arguments_of_flax_s():
    def names(function):
        return set(inspect.signature(function).parameters)

    hooks = {"dot_general", "promote_dtype"}  # They would compute something else than the kernel.
    for layer in (Linear, Experts):
        missing = names(nnx.Linear.__init__) - names(layer.__init__) - hooks
        assert missing <= ({"preferred_element_type"} if layer is Experts else set())
    for kind, quantized in QUANTIZED.items():
        assert names(quantized.__call__) == names(kind.__call__)


def test_precision_reaches_the_products_of_floats():
    options = {"trainable": True, "precision": "highest", "rngs": nnx.Rngs(0)}
    x = jnp.ones((2, K))
    linear, experts = Linear(K, N, **options), Experts(1, K, N, **options)
    for call in (lambda: linear(x), lambda: experts(x, jnp.array([2]))):
        assert "Precision.HIGHEST" in str(jax.make_jaxpr(call)())
