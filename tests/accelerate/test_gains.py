"""A norm's gains steer the rounding of the matrices after it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import oracle
from jaxq._src.accelerate.inputs import Gain
from jaxq._src.accelerate.survey import Survey

K, N = 64, 64
X = jax.ShapeDtypeStruct((3, K), jnp.float32)


def rms(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True))


def found(fn, params, x=X):
    """The gains and the shared inputs, by path."""
    survey = Survey(fn, params, (x,))
    (gains, shared), paths = survey.find_inputs(), survey.paths
    named = {paths[i]: (paths[gain.leaf], gain.offset) for i, gain in gains.items()}
    return named, [{paths[i] for i in group} for group in shared]


def test_gains_and_shared_inputs_are_found_in_a_scanned_block():
    def block(x, w):
        h = (rms(x) * (1 + w["gain"])[None]).astype(jnp.bfloat16)
        return x + (jax.nn.silu(h @ w["gate"]) * (w["up"] @ h.T).T) @ w["down"], None

    params = dict.fromkeys(("gate", "up", "down"), np.ones((2, K, K), np.float32))
    params["gain"] = np.ones((2, K), np.float32)
    gains, shared = found(lambda p, x: jax.lax.scan(jax.checkpoint(block), x, p)[0], params)
    assert gains == {"gate": ("gain", 1)}  # The gains do not follow a transpose.
    assert shared == [{"gate", "up"}]


@pytest.mark.parametrize("norm", [nnx.LayerNorm, nnx.RMSNorm])
def test_flax_s_norms_are_found(norm):
    model = nnx.eval_shape(
        lambda: nnx.Sequential(norm(K, rngs=nnx.Rngs(0)), nnx.Linear(K, N, rngs=nnx.Rngs(0)))
    )
    graph, state = nnx.split(model)
    gains, _ = found(lambda state, x: nnx.merge(graph, state)(x), state)
    assert gains == {"layers/1/kernel/value": ("layers/0/scale/value", 0)}


def test_gains_say_nothing_after_a_sum_or_of_a_matrix_with_another_input():
    def fn(p, x):
        h = rms(x) * p["gain"][None]
        return (h + x) @ p["summed"] + h @ p["twice"] + x @ p["twice"]

    assert (
        found(fn, {"gain": np.ones(K), "summed": np.ones((K, N)), "twice": np.ones((K, N))})[0]
        == {}
    )
    assert Gain(0).for_matrices(np.ones((5, K)), (2, K, N)) is None


def test_each_matrix_of_a_stack_keeps_its_large_inputs_better(rng):
    def fn(p, x):
        return jax.lax.scan(lambda x, w: ((rms(x) * w["gain"][None]) @ w["w"], None), x, p)[0]

    w, gains = oracle.normal(rng, (2, K, N)), np.exp(oracle.normal(rng, (2, K)))
    plain = jaxq.quantize(w, "int4", group_size=32)

    def packed(gains):
        return jaxq.pack(fn, {"gain": gains, "w": w}, X, group_size=32)["w"].matrix

    def output_errors(qw):
        errors = (oracle.float64(jaxq.dequantize(qw)) - w) * gains[..., None]
        return np.square(errors).sum(axis=(1, 2))

    assert (output_errors(packed(gains)) < 0.85 * output_errors(plain)).all()
    jax.tree.map(np.testing.assert_array_equal, packed(np.ones_like(gains)), plain)
