"""The arguments of `dot_product_attention` that take exact attention, Flax's, and bad ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attention_cases as cases
import jaxq
from attention_cases import gaussian, quantizing
from jaxq._src.ops.attention.lowering import warn_of_exact_attention
from oracle import F16, F32

MASK = np.random.default_rng(0).random((2, 1, 6, 7)) < 0.7
CLOSE = {"rtol": 0, "atol": 5e-3}  # A GPU multiplies float32 as TF32.


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_of_exact_attention.cache_clear()


@pytest.fixture
def call(rng):
    return gaussian(rng, 6, 7, batch=2, heads=(4, 2), dim=8, dtype=F32)


def jitted(function, call, **keywords):
    return jax.jit(functools.partial(function, **keywords))(call.q, call.k, call.v)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask", MASK),
        ("bias", np.linspace(-2, 2, 28, dtype=F32).reshape(4, 1, 7)),
        ("local_window_size", 1),
        ("implementation", "xla"),
        ("return_residual", True),
    ],
)
def test_unserved_arguments_take_jax_and_warn_once(call, name, value):
    keywords = {name: value, "scale": 0.5, "is_causal": True}
    with pytest.warns(RuntimeWarning, match=f"exact attention.*`{name}`"):
        result = jitted(jaxq.dot_product_attention, call, **keywords)
    expected = jitted(jax.nn.dot_product_attention, call, **keywords)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), result, expected)
    jax.eval_shape(functools.partial(jaxq.dot_product_attention, **keywords), *call.arrays()[:3])


@pytest.mark.parametrize(
    ("dim", "keywords", "reason"),
    [
        (136, {}, "head dimensions up to 128"),
        (8, {"mask": True}, "`mask`"),
        (8, {"precision": "highest"}, "`precision`"),
    ],
)
def test_exact_attention_takes_two_batch_axes_and_ignores_padding(rng, dim, keywords, reason):
    if "precision" in keywords:
        pytest.importorskip("flax")
    lengths = {"q_lengths": [6, 3, 6, 0], "kv_lengths": [4, 7, 0, 7]}
    call = gaussian(rng, 6, 7, batch=4, dim=dim, dtype=F16, scale=0.1, causal=True, **lengths)
    q, k, v, q_lengths, kv_lengths = (
        x.reshape(2, 2, *x.shape[1:]) for x in call.padded_with(np.nan).arrays()
    )
    keywords = keywords | {"query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths}
    with pytest.warns(RuntimeWarning, match=reason):
        result = jitted(
            jaxq.dot_product_attention,
            call.but(q=q, k=k, v=v),
            scale=0.1,
            is_causal=True,
            **keywords,
        )
    assert result.dtype == F16
    np.testing.assert_allclose(result.reshape(call.q.shape), cases.exact(call), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*exact attention:RuntimeWarning")
@pytest.mark.parametrize("keywords", [{}, {"precision": "highest"}], ids=["jax", "flax"])
def test_a_mask_of_numbers_is_flags_or_a_bias(rng, call, keywords):
    if keywords:
        pytest.importorskip("flax")
    attend = jax.jit(functools.partial(jaxq.dot_product_attention, **keywords))
    seen = MASK[0, 0] | np.eye(6, 7, dtype=bool)
    hiding, slopes = np.where(seen, 0, -np.inf), rng.random((6, 7))
    masks_and_biases = [
        (seen, hiding),
        (seen * rng.integers(1, 4, seen.shape), hiding),
        *((np.where(seen, 0, low), hiding) for low in (-np.inf, np.finfo(F32).min, -1e9, -1e4)),
        (np.zeros((6, 7)), 0),
        (slopes, slopes),
        (slopes + hiding, slopes + hiding),
    ]
    masks_and_biases = [(mask.astype(F32), bias) for mask, bias in masks_and_biases]
    masks_and_biases += [(np.int32(seen), hiding), (np.int32(seen) * 10000 - 10000, hiding)]
    for mask, bias in masks_and_biases:
        expected = cases.for_each_head(
            call, lambda q, k, v, _, scale, bias=bias: cases.softmax(q @ k.T * scale + bias) @ v
        )
        np.testing.assert_allclose(attend(call.q, call.k, call.v, mask=mask), expected, **CLOSE)

    seen[2] = False  # Such a row is not NaN, in either form.
    flags, added = (
        attend(call.q, call.k, call.v, mask=mask.astype(F32))
        for mask in (seen, np.where(seen, 0, -np.inf))
    )
    np.testing.assert_allclose(added, flags, equal_nan=False)


def test_exact_attention_takes_values_of_another_width(rng):
    call = cases.with_value_width(rng, gaussian(rng, 6, 7, dim=192, dtype=F32), 128)
    with pytest.warns(RuntimeWarning, match="head dimensions up to 128|`return_residual`"):
        result, residual = jitted(jaxq.dot_product_attention, call, return_residual=True)
    assert residual.shape == call.q.shape[:-1]
    np.testing.assert_allclose(result, cases.exact(call), **CLOSE)


def test_dropout_is_the_same_as_in_flax(call):
    nnx = pytest.importorskip("flax.nnx")
    keywords = {
        "dropout_rate": 0.5,
        "dropout_rng": jax.random.key(1, impl="rbg"),
        "broadcast_dropout": False,
    }
    with pytest.warns(RuntimeWarning, match="`dropout_rate`|`local_window_size`"):
        result = jitted(jaxq.dot_product_attention, call, local_window_size=(2, 1), **keywords)
    window = (np.tri(6, 7, 1) - np.tri(6, 7, -3))[None, None]
    repeated = call.but(k=call.k.repeat(2, axis=2), v=call.v.repeat(2, axis=2))
    expected = jitted(nnx.dot_product_attention, repeated, mask=window, **keywords)
    np.testing.assert_allclose(result, expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
def test_as_the_attention_fn_of_nnx(rng):
    nnx = pytest.importorskip("flax.nnx")
    x = rng.standard_normal((2, 12, 16), F32)
    layer = nnx.MultiHeadAttention(
        2, 16, decode=False, dropout_rate=0.5, deterministic=True, rngs=nnx.Rngs(0)
    )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def apply(attention_fn, sow_weights):
        own = nnx.clone(layer)
        own.attention_fn = attention_fn
        y = own(x, is_causal=True, sow_weights=sow_weights)
        return y, jax.tree.leaves(nnx.state(own, nnx.Intermediate))

    expected, weights = apply(nnx.dot_product_attention, True)
    with quantizing():
        result, _ = apply(jaxq.dot_product_attention, False)
    assert 0.002 < cases.relative_l1(result, np.float64(expected)) < 0.05
    with pytest.warns(RuntimeWarning, match="`module`"):
        _, sown = apply(jaxq.dot_product_attention, True)
    assert len(sown) == 1
    np.testing.assert_allclose(sown, weights, **CLOSE)


def test_as_the_attention_fn_of_linen(rng):
    linen = pytest.importorskip("flax.linen")
    x = rng.standard_normal((12, 16), F32)
    plain = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, force_fp32_for_softmax=True)
    layer = plain.clone(attention_fn=jaxq.dot_product_attention)
    shapes = jax.eval_shape(lambda: plain.init(jax.random.key(0), x, deterministic=True))
    variables = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, F32) / 4, shapes)

    def apply(layer, **keywords):
        keywords |= {"rngs": {"dropout": jax.random.key(1, impl="rbg")}, "mutable": "intermediates"}
        return jax.jit(functools.partial(layer.apply, **keywords))(variables, x)

    with quantizing():
        (result, _), (expected, _) = (apply(own, deterministic=True) for own in (layer, plain))
    assert 0.002 < cases.relative_l1(result, np.float64(expected)) < 0.05
    training = {"deterministic": False, "sow_weights": True}
    with pytest.warns(RuntimeWarning, match="`dropout_rate`|`module`"):
        result = apply(layer, **training)
    expected = apply(plain, **training)
    for actual, wanted in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        np.testing.assert_allclose(actual.reshape(wanted.shape), wanted, **CLOSE)


def test_dtypes_are_promoted_or_converted(call):
    def dtype_of(*dtypes, **keywords):
        arrays = map(jax.ShapeDtypeStruct, (call.q.shape, call.k.shape, call.v.shape), dtypes)
        attend = functools.partial(jaxq.dot_product_attention, **keywords)
        return jax.eval_shape(attend, *arrays).dtype

    assert dtype_of(F16, F32, F16) == F32
    assert dtype_of(F32, F32, F32, dtype=jnp.bfloat16) == jnp.bfloat16
    assert dtype_of(*[jnp.float8_e4m3fn] * 3) == jnp.float8_e4m3fn


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pv": "int8"}, ValueError, "pv must be 'fp8' or 'f16'"),
        ({"query": np.zeros((2, 6, 4, 8), np.int32)}, TypeError, "query must have a floating"),
        ({"query": np.zeros((6, 8))}, ValueError, r"\[..., tokens, heads, dim\]"),
        ({"query": np.zeros((2, 6, 3, 8))}, ValueError, "multiple of key's"),
        ({"query": np.zeros((2, 6, 4, 9))}, ValueError, "head dimensions must be the same"),
        ({"query": np.zeros((1, 6, 4, 8))}, ValueError, "batch axes"),
        ({"value": np.zeros((2, 8, 2, 8))}, ValueError, "differ only in their last axis"),
        ({"query_seq_lengths": [1.0, 2.0]}, TypeError, "query_seq_lengths must have an integer"),
        ({"key_value_seq_lengths": [1]}, ValueError, "key_value_seq_lengths has shape"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": np.ones(2)}, ValueError, "scale must be a real scalar"),
        ({"mask": np.ones((7, 6), bool)}, ValueError, "mask has shape"),
        ({"mask": np.ones((6, 7), np.complex64)}, TypeError, "mask must be real"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be a floating"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_rng"),
        ({"precision": "highest", "return_residual": True}, ValueError, "cannot be used with"),
    ],
)
def test_bad_arguments(call, changes, error, message):
    with pytest.raises(error, match=message):
        jaxq.dot_product_attention(**{"query": call.q, "key": call.k, "value": call.v} | changes)


def test_a_traced_is_causal_is_refused(call):
    with pytest.raises(TypeError, match="is_causal must be a Python bool"):
        jax.jit(jaxq.dot_product_attention)(call.q, call.k, call.v, is_causal=True)
