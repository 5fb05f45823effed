"""`quantize_model` says so when much of a model is outside the layers that it knows."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jaxq.linen
import jaxq.nnx

WIDTH = 64


def quantize_nnx(outputs, **options):
    """A known layer with `outputs`, a bare matrix, and others that `pack` leaves in float too."""

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.known = nnx.Linear(WIDTH, outputs, rngs=rngs)
            self.conv = nnx.Conv(256, 256, 3, rngs=rngs)
            self.own, self.router = (nnx.Param(jnp.ones(s)) for s in [(WIDTH, 4, 16), (4096, 8)])

    return jaxq.nnx.quantize_model(nnx.eval_shape(lambda: Model(nnx.Rngs(0))), "int4", **options)


def quantize_linen(outputs, **options):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.param("own", nn.initializers.ones, (WIDTH, 4, 16))
            self.param("router", nn.initializers.ones, (4096, 8))
            return nn.Conv(256, 3)(nn.Dense(outputs, name="known")(x))

    x = jax.ShapeDtypeStruct((1, 2, WIDTH), jnp.float32)
    variables = jax.eval_shape(Model().init, jax.random.key(0), x)
    return jaxq.linen.quantize_model(Model(), variables, "int4", x, **options)


@pytest.mark.parametrize("quantize", [quantize_nnx, quantize_linen])
def test_over_a_tenth_in_float_points_to_pack(quantize):
    with pytest.warns(UserWarning, match=r"^11% of the weights .*: own\. jaxq\.pack") as caught:
        quantize(8 * WIDTH)
    assert [warning.filename for warning in caught] == [__file__]
    quantize(9 * WIDTH)
    quantize(9 * WIDTH, rules={"known": None})


def test_layers_that_cannot_be_packed_count():
    model = nnx.Linear(WIDTH, WIDTH, dot_general=lambda *a, **k: None, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match=r"custom dot_general.* 100% of the weights") as caught:
        jaxq.nnx.quantize_model(model, "int4")
    assert len(caught) == 1
