"""`quantize_tree`, on dicts and on an Equinox model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from oracle import assert_product, normal, weights_of

K, N = 32, 32


def blank(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_only_float_matrices_are_packed(rng):
    kept = {"bias": normal(rng, N), "ids": np.zeros((2, 2), np.int32), "name": "a", "none": None}
    w = normal(rng, (K, N))
    small = jaxq.quantize_tree({"layers": [{"w": w}], **kept}, "int8")
    assert all(small[name] is leaf for name, leaf in kept.items())
    qw, x = small["layers"][0]["w"], normal(rng, (8, K))
    assert np.linalg.norm(weights_of(qw).dense - w) < 0.01 * np.linalg.norm(w)
    assert_product(x @ qw, x, weights_of(qw).dense)
    with pytest.raises(TypeError, match=r"goes on the right: x @ qw.*'NK'"):
        qw @ x.T
    assert jaxq.quantize_tree(small, "int4")["layers"][0]["w"].format == "int8"


def test_rules_and_layouts():
    tree = {"stack": blank(3, K, 48), "heads": blank(K, 4, 8), "conv": blank(3, 3, 4, 4)}
    with pytest.raises(ValueError, match=r"'conv' has shape \(3, 3, 4, 4\), which is ambiguous"):
        jaxq.quantize_tree(tree, "int4")
    layouts, rules = {"stack": "SNK", "heads": "KNN"}, {"conv": None, "heads": "fp8"}
    small = jaxq.quantize_tree(tree, "int4", group_size=32, layouts=layouts, rules=rules)
    assert (small["stack"].shape, small["stack"].matrix.shape) == ((3, K, 48), (3, 48, K))
    assert repr(small["heads"]) == "QArray(fp8[32, 32], per channel)"
    assert small["conv"] is tree["conv"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": {"w": "KSN"}}, "any S first"),
        ({"layouts": {"w": "SKN"}}, "does not fit the layout 'SKN'"),
        ({"layouts": {"v": "KN"}}, r"layouts\['v'\] matches no float array"),
        ({"rules": {"w": {"activations": "int8"}}}, "pass them to jaxq.matmul"),
        ({}, "leaf 'w' holds NaN"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.quantize_tree({"w": np.full((K, N), np.nan, np.float32)}, "int8", **options)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0))
    layers = [eqx.nn.Embedding(N, K, key=keys[0]), eqx.nn.Linear(K, N, key=keys[1])]
    small = jaxq.quantize_tree(eqx.nn.Sequential(layers), "int8", layouts={"*": "NK"})
    ids = np.arange(-8, 8)
    # Warnings are errors here, so this also shows that no float matrix is rebuilt.
    y = eqx.filter_jit(lambda model: jax.vmap(model)(ids))(small)
    table, weights = (weights_of(layer.weight.matrix).dense for layer in small.layers)
    assert_product(y, np.float32(table.T[ids]), weights, layers[1].bias)
    assert_product((small[1].weight @ np.float32(table)).T, np.float32(table.T), weights)
