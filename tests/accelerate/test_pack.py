"""What `pack` chooses, what becomes of its result, and what the user is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxq
from accelerated import abstract, assert_close, in_floats, is_packed, packed_and_float
from meshes import assert_sharded, in_both_modes, make_mesh
from oracle import assert_same_bits, normal

D = 64
IDS = np.arange(6)
SHAPES = {
    "embed": (96, D),
    "gain": (1, D),
    "conv": (3, D, D),
    "router": (D, 32),
    "experts": (32, D, D),
    "tiny": (D, 4),
    "head": (2, 48, D),
}


def model(p, ids):
    x = p["embed"][ids] * p["gain"]
    x = lax.conv_general_dilated(x[None], p["conv"], [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
    _, chosen = lax.top_k(x[0] @ p["router"], 2)
    x = jnp.einsum("td,tedf->tef", x[0], p["experts"][chosen]).sum(1)
    return x @ p["tiny"], jnp.einsum("td,nhd->tnh", x, p["head"])


def formats(packed):
    return {name: leaf.matrix.format for name, leaf in packed.items() if is_packed(leaf)}


def test_what_is_packed_by_default():
    packed = jaxq.pack(model, abstract(SHAPES), jax.ShapeDtypeStruct((6,), np.int32))
    assert formats(packed) == {"embed": "int8", "experts": "int4", "head": "int4"}
    assert {name: leaf.shape for name, leaf in packed.items()} == SHAPES
    assert packed["head"].matrix.shape == (D, 96)


def test_rules_overrule_the_defaults():
    rules = {"router": "int8", "tiny": "fp8", "head": None}
    packed = jaxq.pack(model, abstract(SHAPES), IDS, format="int8", rules=rules, embeddings=None)
    assert formats(packed) == {"router": "int8", "tiny": "fp8", "experts": "int8"}


def test_report():
    text = jaxq.report(model, jaxq.pack(model, abstract(SHAPES), IDS), IDS)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line}
    assert rows["embed"] == "96x64 int8 6,528 look-up"
    assert rows["head"].startswith("2x48x64 int4/128 3,648 matmul of 6 x 64 x 96, kernel ")
    assert rows["router"] == "64x32 float32 8,192 float: a router"
    assert rows["conv"].endswith("float: read by conv_general_dilated")
    assert rows["packed:"].startswith("98.4% of the 145,664 weights")


def tied(p, ids):
    return p["embed"][ids] @ p["head"].T


def test_numpy_weights_are_rounded_as_by_quantize_and_stay_tied(rng, tmp_path):
    table = normal(rng, (96, D))
    packed = jaxq.pack(tied, {"embed": table, "head": table}, IDS)
    assert packed["embed"] is packed["head"]
    expected = jaxq.dequantize(jaxq.quantize(table.T, "int8")).T
    assert_same_bits(jaxq.dequantize(packed["head"]), expected)
    jaxq.save(tmp_path / "tied", packed)
    loaded = jaxq.load(tmp_path / "tied")
    assert loaded["embed"] is loaded["head"]


@pytest.mark.parametrize("through", ["jaxq", "orbax"])
def test_checkpoints(rng, tmp_path, through):
    def fn(p, x):
        return lax.ragged_dot(x, p["w"].reshape(2, D, 48), np.array([1, 2])), x @ p["v"].T

    x, shapes = normal(rng, (3, D)), {"w": (2 * D, 48), "v": (96, D)}
    packed, floats = packed_and_float(rng, fn, shapes, x)
    assert packed["w"].folding.split == (2, D, 48)
    if through == "jaxq":
        jaxq.save(tmp_path / "model", packed)
        loaded = jaxq.load(tmp_path / "model")
    else:
        with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "model", packed)
            checkpointer.wait_until_finished()
            like = jaxq.pack(fn, abstract(shapes), x)
            like = jaxq.shard(like, jax.NamedSharding(jax.make_mesh((1,), ("one",)), P()))
            loaded = jax.device_get(checkpointer.restore(tmp_path / "model", like))
    assert_close(jax.jit(jaxq.accelerate(fn))(loaded, x), in_floats(fn, floats, x))


@in_both_modes
def test_shardings_are_kept(rng, mode):
    def fn(w, x):
        return jnp.einsum("td,dnh->tnh", x, w)

    mesh = make_mesh(mode)
    w = jax.device_put(normal(rng, (D, 3, 32)), jax.NamedSharding(mesh, P(None, None, "model")))
    packed = jaxq.pack(fn, w, normal(rng, (3, D)), format="int8")
    assert_sharded(packed.matrix, mesh, None, "model")
    assert jaxq.sharding.sharding_of(packed).is_equivalent_to(w.sharding, 3)
    with pytest.raises(ValueError, match=r"leaf 'w': .* cannot be split along K"):
        jaxq.shard({"w": packed}, {"w": jax.NamedSharding(mesh, P("data"))})


def test_one_warning_names_the_leaf_and_the_operation(rng):
    def fn(p, x):
        return x @ p["layer"]["w"] + jnp.sin(p["layer"]["w"]).max() + jnp.sin(p["layer"]["w"])[:3]

    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, fn, {"layer": {"w": (D, D)}}, x)
    with pytest.warns(UserWarning, match=r"'layer/w' is dequantized .* for sin") as caught:
        y = jax.jit(jaxq.accelerate(fn))(packed, x)
    assert len(caught) == 1
    assert_close(y, in_floats(fn, floats, x))
    assert "dequantized for sin" in jaxq.report(fn, packed, x)


def test_a_product_along_other_axes_than_were_packed(rng):
    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, lambda w, x: x @ w, (D, D), x)
    with pytest.warns(UserWarning, match="dot_general, because it is contracted along other axes"):
        assert_close(jaxq.accelerate(lambda w, x: x @ w.T)(packed, x), x @ floats.T)


def test_pack_warns_of_a_matrix_that_it_cannot_reach():
    def fn(p, x):
        return x @ p["plain"] @ jnp.tanh(p["squashed"])

    with pytest.warns(UserWarning, match=r"squashed \(read by tanh\)"):
        jaxq.pack(fn, abstract({"plain": (D, D), "squashed": (D, D)}), abstract((3, D)))


def test_errors():
    params = abstract(SHAPES)
    with pytest.raises(ValueError, match="fn uses no matrix"):
        jaxq.pack(lambda p, ids: p["embed"].sum() * ids, params, IDS)
    with pytest.raises(ValueError, match=r"rules\['heed'\] matches no .*'head'"):
        jaxq.pack(model, params, IDS, rules={"heed": None})
    packed = jaxq.pack(model, params, IDS)
    for other in ({"model": packed}, list(packed.values()), packed | {"head": packed["embed"]}):
        with pytest.raises((ValueError, TypeError), match="structure"):
            jax.eval_shape(jaxq.accelerate(model), other, IDS)
