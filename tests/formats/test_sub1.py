"""sub1: its rounding, its streams, and `matmul` with them. test_io.py holds it to QMoE's files."""

import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest

import jaxq
from jaxq._src.array.codes import dequantize_channels
from jaxq._src.ops import handlers
from oracle import (
    BF16,
    DTYPES,
    F16,
    F32,
    INT8,
    MANY_TOKENS,
    Call,
    assert_product,
    assert_same_bits,
    check_calls,
    normal,
    sparse_weights,
    weights_of,
)

K, N = 301, 37


def awkward_weights(rng, shape=(K, N)):
    """The first channels are all zero, all positive, all negative, dense, and zero but the last."""
    weights = sparse_weights(rng, shape)
    weights.codes[..., :5] = [0, 1, -1, 0, 0]
    weights.codes[..., 3] = rng.choice([-1, 1], shape[:-1])
    weights.codes[..., -1, 4] = 1
    return weights


@jax.jit
def read(qw):
    """The matrix, by `dequantize` and by looking up every channel."""
    return jaxq.dequantize(qw), dequantize_channels(qw, np.arange(qw.shape[1])).T


def assert_stands_for(rng, qw, dense):
    for matrix in read(qw):
        np.testing.assert_array_equal(matrix, dense)
    x = normal(rng, (3, len(dense)))
    assert_product(x @ qw, x, dense)


@pytest.mark.parametrize("shape", [(1, 5), (28, 5), (2, 3, K, N)], ids=str)
def test_round_trip(rng, shape):
    weights = awkward_weights(rng, shape)
    qw = jaxq.from_codes(weights.codes, weights.scales, "sub1")
    jax.tree.map(assert_same_bits, qw, weights.qw)
    (codes, scales, zeros), dense = jax.jit(lambda q: (jaxq.to_codes(q), jaxq.dequantize(q)))(qw)
    assert_same_bits(codes, weights.codes)
    assert_same_bits(scales, weights.scales)
    assert zeros is None
    np.testing.assert_array_equal(dense, weights.dense)


def test_one_scale_serves_both_levels(rng):
    codes, scales = sparse_weights(rng, (K, N)).codes, rng.uniform(-1, 1, N).astype(F32)
    for given in (scales, scales[None]):
        qw = jaxq.from_codes(codes.astype(np.int32), given, "sub1")
        np.testing.assert_array_equal(jaxq.dequantize(qw), codes * scales)


def test_quantize_rounds_to_each_channels_extremes(rng):
    w = normal(rng, (2, 2001, N))
    w[..., 0], w[..., 1], w[..., 2], w[..., 3] = 0, np.abs(w[..., 1]), -np.abs(w[..., 2]), 0
    w[:, :6, 3] = [4, 2, 2.01, -1, -0.5, -0.51]  # Ties go to zero.
    low, high = w.min(1, keepdims=True).clip(max=0), w.max(1, keepdims=True).clip(min=0)
    expected = np.select([w > high / 2, w < low / 2], [high, low])
    stored = weights_of(jaxq.quantize(w, "sub1"))
    np.testing.assert_array_equal(stored.dense, expected)
    np.testing.assert_array_equal(stored.codes, np.sign(expected))  # Zeros have code 0.


@pytest.mark.parametrize("shape", [(6144, 2080), (2080, 6144)], ids=str)
def test_size_at_the_dictionarys_share_of_zeros(rng, shape):
    draws = rng.random(shape, F32)
    w = (draws < 0.0575).astype(F16) - (draws >= 0.9425)
    assert 0.7 < jaxq.quantize(w, "sub1").bits_per_weight <= 0.81


def test_dense_weights_warn_with_both_sizes(rng):
    w = sparse_weights(rng, (512, 32), share_of_zeros=0.6).dense.astype(F32)
    with pytest.warns(UserWarning, match="in sub1 but .* in ternary") as caught:
        qw = jaxq.quantize(w, "sub1")
    (warning,) = caught
    assert warning.filename == __file__
    assert f"{qw.nbytes} bytes ({qw.bits_per_weight:.2f} bits" in str(warning.message)
    assert f"{4 * 32 * 28 + 32 * 4} bytes (1.81 bits" in str(warning.message)
    np.testing.assert_array_equal(jaxq.dequantize(qw), w)


def test_only_concrete_weights_can_be_packed(rng):
    weights = sparse_weights(rng, (K, N))
    w = weights.dense.astype(F32)
    for transform in (jax.jit, jax.vmap, lambda f: lambda w: jax.eval_shape(f, w)):
        with pytest.raises(TypeError, match="sub1 needs concrete weights"):
            transform(lambda w: jaxq.quantize(w, "sub1"))(w[None])
    with pytest.raises(TypeError, match="sub1 needs concrete codes"):
        jax.jit(lambda codes: jaxq.from_codes(codes, weights.scales, "sub1"))(weights.codes)

    @jax.jit
    def from_constants(scales):
        return jaxq.quantize(w, "sub1"), jaxq.from_codes(weights.codes, scales, "sub1")

    for qw in from_constants(weights.scales):
        np.testing.assert_array_equal(jaxq.dequantize(qw), w)


def test_is_a_qarray(rng):
    qw = sparse_weights(rng, (2, K, N)).qw
    assert isinstance(qw, jaxq.QArray)
    assert (qw.shape, qw.ndim, qw.format, qw.group_size) == ((2, K, N), 3, "sub1", -1)
    assert qw.nbytes == 2 * qw.codes.size + 2 * N * 12
    assert repr(qw) == f"QArray(sub1[2, {K}, {N}], per channel)"
    assert repr(jax.tree.map(lambda _: 0, qw)) == "QArray(sub1[?], per channel)"
    keys = [path[0].key for path, _ in jax.tree.leaves_with_path(qw)]
    assert keys == ["codes_v1", "channel_scales_v1", "lows_v1", "starts_v1"]
    jax.tree.map(assert_same_bits, pickle.loads(pickle.dumps(qw)), qw)
    explanation = jaxq.explain(jax.ShapeDtypeStruct((2, 5, K), BF16), qw)
    assert f"M=5 and {qw!r}" in explanation


@pytest.mark.parametrize("field", ["codes", "channel_scales", "lows", "starts"])
def test_damaged_leaves_are_noticed(rng, field):
    qw = jax.device_get(sparse_weights(rng, (K, N)).qw)
    leaf = getattr(qw, field)
    with pytest.raises(TypeError, match=rf"qw\.{field} must be"):
        jaxq.dequantize(dataclasses.replace(qw, **{field: leaf.astype(BF16)}))
    with pytest.raises(ValueError, match="has shape"):
        jaxq.dequantize(dataclasses.replace(qw, **{field: leaf[:0]}))


def test_takes_no_quantized_activations(rng):
    qw = sparse_weights(rng, (K, N)).qw
    with pytest.raises(ValueError, match=r"activations='int8' cannot .* sub1 weights take none"):
        jaxq.matmul(normal(rng, K), qw, activations="int8")
    with pytest.raises(ValueError, match="an int8 x cannot be used with sub1"):
        jaxq.matmul(np.ones(K, INT8), qw)


@pytest.mark.parametrize("shape", [(1, 5), (27, 5), (K, N), (4099, 130), (3, 200, 17)], ids=str)
def test_matmul(rng, shape):
    *stack, k, n = shape
    weights, bias = awkward_weights(rng, shape), normal(rng, (*stack, n))
    sizes = [*itertools.product(DTYPES, [1, 16, MANY_TOKENS]), (BF16, 0), (BF16, 5), (BF16, 17)]
    calls = [Call(normal(rng, (*stack, m, k), dtype), weights, bias) for dtype, m in sizes]
    calls += [call._replace(kernel="dequantize") for call in calls[1:9:3]]
    *_, unbiased = check_calls([*calls, calls[1]._replace(bias=None, out_dtype=F32)])
    assert not unbiased[..., 0].any()


def test_levels_of_any_magnitude_with_float16_x(rng):
    calls = []
    for (level, size), m in itertools.product([(1e-8, 1e4), (1e6, 1e-3)], [3, MANY_TOKENS]):
        x = (rng.uniform(-1, 1, (m, K)) * size).astype(F16)
        calls.append(Call(x, sparse_weights(rng, (K, N), level), out_dtype=F32))
    check_calls(calls)


def test_nan_in_a_token_spares_the_others(rng):
    weights, multiply = awkward_weights(rng), jax.jit(jaxq.matmul)
    for m in (4, MANY_TOKENS):
        x = normal(rng, (m, K))
        x[1, 0], x[2, -1] = np.nan, np.inf
        y = np.asarray(multiply(x, weights.qw))
        assert not np.isfinite(y[1:3]).any()
        assert_product(np.delete(y, [1, 2], 0), np.delete(x, [1, 2], 0), weights.dense)


def test_stacks_pad_to_the_longest_stream(rng):
    matrices = [sparse_weights(rng, (K, N), share_of_zeros=share) for share in (0.9, 0.2, 1)]
    dense, x = np.stack([weights.dense for weights in matrices]), normal(rng, (4, K))

    @jax.jit
    def run(x, qws):
        stack = jaxq.stack(qws)
        mapped = jax.vmap(lambda qw: x @ qw)(stack), jax.lax.map(lambda qw: x @ qw, stack)
        by_token = jax.vmap(lambda row: row @ stack, out_axes=1)(x)
        return stack, jax.vmap(jaxq.dequantize)(stack), [x @ stack, *mapped, by_token]

    stack, dequantized, results = run(x, [weights.qw for weights in matrices])
    assert stack.codes.shape == (3, *matrices[1].qw.codes.shape)
    np.testing.assert_array_equal(dequantized, dense)
    for y in results:
        assert_product(y, x, dense)


def test_any_codes_may_follow_a_channel_and_starts_may_be_offset(rng):
    weights = awkward_weights(rng)
    qw = jax.device_get(weights.qw)
    channels = [
        np.append(codes, rng.integers(0, 2**16, rng.integers(0, 200), np.uint16))
        for codes in np.split(qw.codes, qw.starts[1:])
    ]
    starts = np.cumsum([1000, *map(len, channels[:-1])], dtype=np.int32)
    padded = dataclasses.replace(qw, codes=np.concatenate(channels), starts=starts)
    assert_stands_for(rng, padded, weights.dense)


@pytest.mark.parametrize(
    "reader", ["plain JAX", pytest.param("kernels", marks=pytest.mark.sanitizer)]
)
def test_corrupt_leaves_are_read_within_bounds(rng, reader):
    """Whatever the stream holds, a weight is zero or one of its channel's levels."""
    qw = jax.device_get(sparse_weights(rng, (K, N)).qw)
    length, limits = len(qw.codes), np.iinfo(np.int32)
    streams = [qw.codes, rng.integers(0, 2**16, length), np.zeros(length), np.full(length, 25)]
    tables = [
        qw.starts,
        qw.starts[::-1],
        np.zeros(N),
        rng.integers(-length, 2 * length, N),
        rng.choice([limits.min, limits.max, -1, 0], N),
    ]

    def run(qw):
        identity = np.eye(K, dtype=F32)
        if reader == "plain JAX":
            return read(qw)
        # Not by way of XLA's dot, on which compute-sanitizer itself can crash.
        shape = jax.ShapeDtypeStruct((*qw.shape[:-2], N, K), F32)
        matrix = handlers.call_with_weights("dequantize", shape, qw, identity).mT
        return matrix, identity[:1] @ qw, identity[-16:] @ qw

    corrupt = [
        dataclasses.replace(qw, codes=codes.astype(np.uint16), starts=starts.astype(np.int32))
        for codes, starts in itertools.product(streams, tables)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *corrupt)
    for w in jax.device_get(jax.jit(run if reader == "kernels" else jax.vmap(run))(stacked)):
        levels = [np.isclose(w, level, rtol=1e-3) for level in (0, qw.lows, qw.channel_scales)]
        assert np.any(levels, axis=0).all()
