"""`tune`: trains on the whole model, and keeps only what helps on held-out batches."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
import oracle
from calibration_checks import assert_saw
from jaxq._src.calibrate import tuning

WIDTH, TOKENS = 32, 128
OPTIONS = {"group_size": 32, "rules": {"*linear*": "int4"}}


class Model(nnx.Module):
    """Only a few outputs count, which the layer-wise pass cannot know."""

    def __init__(self):
        self.norm = nnx.RMSNorm(WIDTH, rngs=nnx.Rngs(0))
        self.linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.linear(self.norm(x))[:, :2]


def divergence(small, model, x):
    def log_probabilities(gains, w):
        logits = (x / np.sqrt(np.square(x).mean(axis=1, keepdims=True)) * gains @ w)[:, :2]
        return logits - np.logaddexp(*logits.T)[:, None]

    log_p = log_probabilities(1, oracle.float64(model.linear.kernel[...]))
    log_q = log_probabilities(
        *map(oracle.float64, (small.norm.scale[...], small.linear.kernel.dequantize()))
    )
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()


def test_tuning_lowers_the_divergence_on_unseen_data(rng, hessians):
    model, (*samples, unseen) = Model(), oracle.normal(rng, (4, TOKENS, WIDTH))
    tuned = jaxq.nnx.quantize_model(model, calibration=samples, tune=12, **OPTIONS)
    fitted = np.concatenate(samples[::2])
    assert_saw(hessians["linear"], fitted / np.sqrt(np.square(fitted).mean(axis=1, keepdims=True)))
    plain = jaxq.nnx.quantize_model(model, calibration=samples[::2], **OPTIONS)
    np.testing.assert_array_equal(
        tuned.linear.kernel.matrix.codes, plain.linear.kernel.matrix.codes
    )
    assert divergence(tuned, model, unseen) < 0.7 * divergence(plain, model, unseen)
    assert (np.asarray(tuned.norm.scale[...]) != 1).all()
    assert (np.asarray(model.norm.scale[...]) == 1).all()


def test_training_that_does_harm_is_dropped(rng, monkeypatch):
    def calibrated(samples, **options):
        params = {"linear": w}
        return jaxq.pack(
            lambda p, x: x @ p["linear"], params, calibration=samples, **OPTIONS, **options
        )

    monkeypatch.setattr(tuning, "_AIM", 1e4)
    monkeypatch.setattr(tuning, "_LARGEST_RATE", 1.0)
    w, samples = oracle.normal(rng, (WIDTH, WIDTH)), list(oracle.normal(rng, (3, TOKENS, WIDTH)))
    tuned = calibrated(samples, tune=True, loss="mse")
    jax.tree.map(np.testing.assert_array_equal, tuned, calibrated(samples[::2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": True}, "needs calibration"),
        ({"tune": True, "calibration": [np.ones((1, WIDTH))]}, "at least 2"),
        ({"tune": -1}, "tune must be"),
        ({"loss": "l1"}, "loss must be"),
        ({"resume": "folder"}, "needs calibration"),
        ({"resume": __file__, "calibration": []}, "is a file"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.pack(lambda w, x: x @ w, np.ones((WIDTH, WIDTH)), **options)
