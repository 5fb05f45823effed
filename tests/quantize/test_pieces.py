"""A large matrix is rounded in runs of channels, with one result wherever it lies."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq._src.formats import get_format
from jaxq._src.quantize import pieces
from jaxq._src.quantize.rounding import round_from_host
from oracle import BF16, F32, Scheme, assert_same_bits, normal, weights_of

# No other test has this shape, so no program that was compiled for whole matrices serves it.
K, N = 136, 83


@pytest.mark.parametrize("scheme", [Scheme("int4", 64, False), Scheme("lut4")], ids=str)
def test_quantize_fake_quantize_and_the_host_agree(rng, monkeypatch, scheme):
    # Rows whose size differs from run to run would make a search of one run choose otherwise.
    sizes = np.repeat(rng.uniform(0.1, 1, (K, 3)), 32, axis=-1)[:, :N]
    w, (format, group_size, symmetric) = (normal(rng, (K, N)) * sizes).astype(F32), scheme
    options = {"group_size": group_size, "symmetric": symmetric}
    whole = jaxq.quantize(w[None], format, **options)

    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", K * 32)
    assert len(pieces.channel_runs(K, N)) == 3
    qw = jaxq.quantize(w, format, **options)
    on_host = round_from_host(w, get_format(format), group_size, symmetric, jax.device_put)
    jax.tree.map(assert_same_bits, on_host, qw)
    dense = weights_of(qw).dense
    np.testing.assert_allclose(jaxq.fake_quantize(w, format, **options), dense, rtol=1e-6)
    assert np.isclose(dense, weights_of(whole).dense[0], rtol=1e-3, atol=1e-5).mean() > 0.99


@pytest.mark.parametrize(("format", "dtype"), [("int4", BF16), ("lut4", F32)])
def test_a_vocabulary_needs_no_temporary_of_its_own_size(format, dtype):
    w = jax.ShapeDtypeStruct((4096, 128256), dtype)
    program = jax.jit(lambda w: jaxq.quantize(w, format)).lower(w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.size
