"""How well one layer is rounded, judged in float64 on inputs that calibration did not see."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
import oracle
from oracle import Scheme

K, N = 80, 24  # The last group is short.
TOKENS = 512
SCHEMES = [
    Scheme("int4", 32),
    Scheme("nvfp4", 16),
    Scheme("lut4", 32),
    Scheme("fp8", 64),
    Scheme("int2", -1, symmetric=False),
    Scheme("ternary", 128),
]


def correlated(rng):
    """Inputs to calibrate on, and others to judge by."""
    mixing = rng.standard_normal((K, K)) * np.geomspace(1, 0.01, K)[:, None]
    x = rng.standard_normal((2, TOKENS, K)) @ mixing * rng.uniform(0.5, 2, K)
    return x.astype(np.float32)


def calibrated(w, x, scheme=SCHEMES[0]):
    layer = nnx.Linear(K, N, use_bias=False, kernel_init=lambda *_: jnp.array(w), rngs=nnx.Rngs(0))
    small = jaxq.nnx.quantize_model(layer, **scheme._asdict(), calibration=np.split(x, 2))
    return small.kernel.matrix


def values(qw):
    return oracle.float64(jaxq.dequantize(qw))


def output_error(x, w, rounded):
    x, w = oracle.float64(x), oracle.float64(w)
    return np.linalg.norm(x @ (rounded - w)) / np.linalg.norm(x @ w)


def textbook_gptq(w, x):
    """int4, with activation ordering and static groups of 32, as Frantar et al. give it."""
    w, hessian = oracle.float64(w), oracle.float64(x).T @ oracle.float64(x)
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(K)
    scales = np.array([abs(w[k // 32 * 32 :][:32]).max(axis=0) / 7.5 for k in range(K)])
    order = np.argsort(-hessian.diagonal())
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    w, scales = w[order], scales[order]
    for k in range(K):
        rounded = np.clip(np.round(w[k] / scales[k]), -8, 7) * scales[k]
        w[k:] -= np.outer(upper[k, k:] / upper[k, k], w[k] - rounded)
    return w[np.argsort(order)]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_grid_gains_on_rounding(rng, scheme):
    w, (seen, unseen) = oracle.normal(rng, (K, N)), correlated(rng)
    qw = calibrated(w, seen, scheme)
    plain = jaxq.quantize(w, **scheme._asdict())
    assert (repr(qw), qw.nbytes, qw.transform) == (repr(plain), plain.nbytes, None)
    assert output_error(unseen, w, values(qw)) < 0.6 * output_error(unseen, w, values(plain))


def test_it_gains_on_textbook_gptq(rng):
    w, (seen, unseen) = oracle.normal(rng, (K, N)), correlated(rng)
    ours, textbook = values(calibrated(w, seen)), textbook_gptq(w, seen)
    assert output_error(unseen, w, ours) < 0.95 * output_error(unseen, w, textbook)


def test_sub1_gains_and_stays_sparse(rng):
    pytest.importorskip("jaxq._cpu")
    w, (seen, unseen) = oracle.normal(rng, (K, N)), correlated(rng)
    ours, plain = values(calibrated(w, seen, Scheme("sub1", -1))), values(jaxq.quantize(w, "sub1"))
    assert output_error(unseen, w, ours) < 0.7 * output_error(unseen, w, plain)
    assert (ours == 0).mean() > 0.6
    with pytest.warns(UserWarning, match="no smaller than ternary"):
        calibrated(np.sign(w), seen, Scheme("sub1", -1))


def test_ternary_weights_keep_their_values(rng):
    w = (rng.integers(-1, 2, (K, N)) * 0.037).astype(np.float32)
    rounded = values(calibrated(w, correlated(rng)[0], Scheme("ternary", 128)))
    np.testing.assert_allclose(rounded, w, rtol=1e-6)


@pytest.mark.parametrize("flaw", ["one token", "dead inputs", "equal inputs", "an outlier"])
def test_a_singular_hessian_is_survived(rng, flaw):
    w, (x, _) = oracle.normal(rng, (K, N)), correlated(rng)
    if flaw == "one token":
        x[1:] = 0
    elif flaw == "dead inputs":
        x[:, 5:] = 0
    elif flaw == "equal inputs":
        x[:] = x[:, :1]
    else:
        x[:, :2] = 1e6 * x[:, :1]
    ours, plain = values(calibrated(w, x)), values(jaxq.quantize(w, "int4", group_size=32))
    assert output_error(x, w, ours) < output_error(x, w, plain)
    # Weights that the samples say nothing about are still near their own values.
    assert np.linalg.norm(ours - w) < 2 * np.linalg.norm(plain - w)


FILLERS = {
    "zeros": lambda rng, x: np.zeros((TOKENS, K)),
    "repeats": lambda rng, x: np.resize(x, (TOKENS, K)),
    "faint tokens": lambda rng, x: 1e-3 * oracle.normal(rng, (TOKENS, K)),
}


def among(rng, x, filler):
    return np.concatenate([x, FILLERS[filler](rng, x)], dtype=np.float32)[:TOKENS]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("filler", FILLERS)
def test_few_tokens_do_no_harm(rng, scheme, filler):
    w = oracle.normal(rng, (K, N))
    plain = values(jaxq.quantize(w, **scheme._asdict()))
    for count in (1, 3, 24, K, 2 * K):
        ours = values(calibrated(w, among(rng, oracle.normal(rng, (count, K)), filler), scheme))
        # On independent inputs, the error of the outputs is that of the weights.
        assert np.linalg.norm(ours - w) < 1.1 * np.linalg.norm(plain - w), count


def test_few_correlated_tokens_still_help(rng):
    w, (seen, unseen) = oracle.normal(rng, (K, N)), correlated(rng)
    ours = values(calibrated(w, among(rng, seen[:40], "zeros")))
    plain = values(jaxq.quantize(w, "int4", group_size=32))
    assert output_error(unseen, w, ours) < 0.8 * output_error(unseen, w, plain)


def test_rows_of_zeros_are_not_tokens(rng):
    w, x = oracle.normal(rng, (K, N)), correlated(rng)[0]
    x[100:] = 0
    padded, bare = (output_error(x, w, values(calibrated(w, rows))) for rows in (x, x[:100]))
    assert padded == pytest.approx(bare, rel=0.02)


def test_magnitudes_do_not_matter(rng):
    w, (x, _) = oracle.normal(rng, (K, N)), correlated(rng)
    w[:, 0] = w[32:64, 1] = 0
    sizes = np.exp2(rng.integers(-80, 80, N)).astype(np.float32)
    expected = values(calibrated(w, x))
    assert not expected[:, 0].any()
    np.testing.assert_array_equal(values(calibrated(w * sizes, x * 2.0**-20)), expected * sizes)
