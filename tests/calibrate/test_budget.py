"""`bits`: a mean size is met, and spent where it matters."""

import ast
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.linen
import jaxq.nnx
import oracle
from jaxq._src.quantize import estimates
from jaxq._src.quantize.rules import Scheme

SIDE = 128


def fn(p, x):
    """An error in `loud` costs 400 times one in `quiet` or in its `twin`."""
    return x @ p["loud"] + (jnp.sin(x) @ p["quiet"] + jnp.cos(x) @ p["twin"]) / 20


@pytest.fixture
def params(rng):
    return {name: oracle.normal(rng, (SIDE, SIDE)) / 16 for name in ("loud", "quiet", "twin")}


def printed_rules(capsys):
    return ast.literal_eval(capsys.readouterr().out.removeprefix("rules = "))


def abstract_result(params, rules):
    x = jax.ShapeDtypeStruct((1, SIDE), jnp.float32)
    return jaxq.pack(fn, jax.eval_shape(lambda: params), x, rules=rules)


def mean_bits(tree):
    size = sum(leaf.size for leaf in tree.values())
    return 8 * sum(leaf.matrix.nbytes for leaf in tree.values()) / size


def test_bits_go_where_the_model_is_sensitive_and_the_rules_repeat_it(rng, params, capsys):
    x = oracle.normal(rng, (64, SIDE))
    small = jaxq.pack(fn, params, x, bits=4.4)
    assert 4.25 < mean_bits(small) <= 4.4
    again = jaxq.pack(fn, params, x, rules=printed_rules(capsys))
    jax.tree.map(np.testing.assert_array_equal, again, small)

    def error(weights):
        unseen = oracle.float64(oracle.normal(rng, (256, SIDE)))
        loud, quiet, twin = (oracle.float64(weights[name]) - params[name] for name in params)
        return np.square(
            unseen @ loud + (np.sin(unseen) @ quiet + np.cos(unseen) @ twin) / 20
        ).mean()

    uniform = {name: jaxq.quantize(w, "int4", group_size=32) for name, w in params.items()}
    rounded = {name: leaf.dequantize() for name, leaf in small.items()}
    assert error(rounded) < error({name: jaxq.dequantize(w) for name, w in uniform.items()}) / 4


def test_matrices_with_one_input_stay_alike_and_rules_count(params, capsys):
    def fused(p, x):
        return (x @ p["loud"] + x @ p["quiet"] / 100) @ p["twin"]

    x = jax.ShapeDtypeStruct((1, SIDE), jnp.float32)
    params["loud"][:, 0] *= 50
    jaxq.pack(fused, params, x, bits=5.6, rules={"twin": "int8"}, trainable=True)
    rules = printed_rules(capsys)
    assert rules["twin"] == "int8"
    assert rules["loud"] == rules["quiet"]
    assert 5.3 < mean_bits(abstract_result(params, rules)) <= 5.6


def test_a_budget_that_cannot_be_met_gives_the_smallest(params, capsys):
    x = jax.ShapeDtypeStruct((1, SIDE), jnp.float32)
    with pytest.raises(ValueError, match="bits=2 cannot be met") as caught:
        jaxq.pack(fn, params, x, bits=2)
    smallest = float(re.search(r"is ([\d.]+) bits", str(caught.value))[1])
    jaxq.pack(fn, params, x, bits=smallest, trainable=True)
    assert mean_bits(abstract_result(params, printed_rules(capsys))) == smallest == 2.25


def test_a_model_without_a_gradient_is_judged_by_its_weights(params):
    def looping(p, x):
        return jax.lax.while_loop(lambda x: x.sum() > 1e9, lambda x: fn(p, x), x)

    with pytest.warns(UserWarning, match="by their weights alone"):
        jaxq.pack(looping, params, params["loud"], bits=4, trainable=True)


def test_flax_models_keep_q_k_and_v_alike(capsys):
    model = nnx.MultiHeadAttention(2, SIDE, decode=False, rngs=nnx.Rngs(0))
    jaxq.nnx.quantize_model(model, bits=3.6, trainable=True)
    rules = printed_rules(capsys)
    assert rules["query"] == rules["key"] == rules["value"] != rules["out"]
    variables = {"params": {name: {"kernel": getattr(model, name).kernel[...]} for name in rules}}
    twin, x = nn.MultiHeadAttention(2, use_bias=False), jnp.ones((1, SIDE))
    jaxq.linen.quantize_model(twin, variables, "int4", x, bits=3.6, trainable=True)
    assert printed_rules(capsys) == rules


@pytest.mark.parametrize(
    "scheme", [("int2", 16), ("int3", -1), ("lut4", 128), ("int6", 64, False), ("nvfp4",)]
)
def test_sizes_are_those_in_memory(scheme):
    shape, scheme = (3, 200, 40), Scheme.create(*scheme)
    options = {"group_size": scheme.group_size, "symmetric": scheme.symmetric}
    w = jax.ShapeDtypeStruct(shape, jnp.float32)
    qw = jax.eval_shape(lambda w: jaxq.quantize(w, scheme.format, **options), w)
    assert estimates.packed_bits(shape, scheme) == 8 * qw.nbytes


def test_the_estimate_is_near_the_error_of_rounding(params):
    w = params["loud"]
    rounded = oracle.float64(jaxq.dequantize(jaxq.quantize(w, "int4", group_size=32)))
    _, (estimate,) = estimates.estimate_errors(lambda: [w], None, [Scheme.create("int4", 32)])
    assert estimate == pytest.approx(np.square(rounded - w).sum() / np.square(w).sum(), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"bits": bits}, "must be a positive number") for bits in (0, "4", math.nan, True)),
        ({"bits": 4, "format": "nf4"}, "cannot go with nf4"),
        ({"bits": 4, "group_size": 32}, "cannot go with int4/32"),
        ({"bits": 4, "rules": {"*": "int4"}}, "nothing to choose"),
        ({"bits": 4, "rules": {"twin": "sub1"}}, "cannot count 'twin'"),
    ],
)
def test_bad_options_are_refused(params, options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.pack(fn, params, params["loud"], **options)


def test_bad_weights_are_refused(params):
    x = jax.ShapeDtypeStruct((1, SIDE), jnp.float32)
    with pytest.raises(TypeError, match="needs concrete weights"):
        jaxq.pack(fn, jax.eval_shape(lambda: params), x, bits=4)
    with pytest.raises(ValueError, match="'twin': it holds NaN"):
        jaxq.pack(fn, params | {"twin": params["twin"] * np.nan}, x, bits=4)
