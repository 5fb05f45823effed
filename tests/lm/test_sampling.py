"""The sampler's draws against the distributions that its options define."""

import jax
import numpy as np
import pytest

from jaxq._src.lm.generation.sampling import NOT_FINITE, make_sampler, new_rows, sample

LOGITS = np.float32([1.0, -0.5, 2.0, 0.0, 1.6, -2.0, 0.4, -np.inf])
SEEN, DRAWS = [1, 2], 20000


def distribution(temperature, top_k, top_p, min_p, penalty):
    logits = np.float64(LOGITS)
    for token in SEEN:
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    odds, order = np.exp(logits / temperature), np.argsort(-logits)
    odds[order[top_k:]] = 0
    enough = np.searchsorted(np.cumsum(odds[order]) / odds.sum(), top_p)
    odds[order[enough + 1 :]] = 0
    odds[odds < min_p * odds.max()] = 0
    return odds / odds.sum()


@pytest.mark.parametrize(
    "options",
    [
        (1.5, 8, 1.0, 1e-9, 2.0),
        (1.0, 3, 1.0, 1e-9, 1.1),
        (1.0, 4, 0.8, 1e-9, 1.1),
        (0.7, 99, 0.0, 1e-9, 3.0),
        (2.0, 8, 0.99, 0.4, 1.1),
    ],
)
def test_draws(options):
    sampler = make_sampler(*options, seed=0)
    rows = new_rows(sampler, len(LOGITS), [SEEN] * DRAWS, 0)
    after = jax.device_get(jax.jit(sample)(sampler, rows, np.tile(LOGITS, (DRAWS, 1))))
    shares, expected = np.bincount(after.tokens, minlength=8) / DRAWS, distribution(*options)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=4 * (0.25 / DRAWS) ** 0.5)
    np.testing.assert_array_equal(after.seen, rows.seen | np.eye(8, dtype=bool)[after.tokens])


def test_greedy_takes_the_first_of_equals_and_notices_nan(rng):
    logits = rng.standard_normal((4, 50000), np.float32)
    logits[0, [777, 40000]], logits[1, 30001], logits[2, 9], logits[3] = 9, np.nan, np.inf, -np.inf
    sampler = make_sampler(0, None, 1, 0, 1, 0)
    after = jax.jit(sample)(sampler, new_rows(sampler, 50000, [()] * 4, 0), logits)
    assert after.tokens.tolist() == [777, NOT_FINITE, NOT_FINITE, NOT_FINITE]
