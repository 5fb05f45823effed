"""Adapters that the peft package wrote (see make.py), against the logits that it computed."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from safetensors.numpy import load_file, save_file

import fake_hub
import jaxq
import jaxq.linen
import jaxq.nnx
import meshes
import oracle
from jaxq.io import BadFileError, load_lora, save_lora

DATA = Path(__file__).parent / "data"
BASE = load_file(DATA / "base.safetensors")
IDS = BASE["ids"]
ADAPTERS = ("plain", "rslora", "embedding")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
UP = "base_model.model.model.layers.0.up"


def weights(name):
    """[outputs, inputs], as torch has them."""
    return BASE[f"{name}.weight"].astype(np.float32) / 8


def experts(layer):
    return np.stack([weights(f"model.layers.{layer}.experts.{e}").T for e in range(2)])


def linear(name):
    kernel = weights(name).T
    init = {"kernel_init": lambda *_: jnp.asarray(kernel), "rngs": nnx.Rngs(0)}
    return nnx.Linear(*kernel.shape, use_bias=False, **init)


class Layer(nnx.Module):
    def __init__(self, index):
        self.up, self.down = (linear(f"model.layers.{index}.{name}") for name in ("up", "down"))
        self.experts = jaxq.nnx.Experts.from_weights(experts(index), "ternary")

    def __call__(self, x):
        x = x + self.down(jnp.tanh(self.up(x)))
        return x + self.experts(x, jnp.array([4, 4]))


class Model(nnx.Module):
    def __init__(self):
        table = jnp.asarray(weights("model.embed_tokens"))
        init = {"embedding_init": lambda *_: table, "rngs": nnx.Rngs(0)}
        self.embed_tokens = nnx.Embed(*table.shape, **init)
        self.layers, self.lm_head = nnx.List(map(Layer, range(2))), linear("lm_head")

    def __call__(self, ids):
        return self.lm_head(self.layers[1](self.layers[0](self.embed_tokens(ids))))


def forward(params, ids):
    """With stacks in a scan, matrices either way round, and an axis that is split in two."""

    def layer(x, w):
        x = x + jnp.einsum("tgh,ghd->td", jnp.tanh(x @ w["up"].T).reshape(-1, 3, 16), w["down"])
        return x + jax.lax.ragged_dot(x, w["experts"], jnp.array([4, 4])), None

    body = params["model"]
    return jax.lax.scan(layer, body["embed_tokens"][ids], body["layers"])[0] @ params["lm_head"]


RUN = jax.jit(jaxq.accelerate(forward))


@pytest.fixture(scope="module")
def model():
    return jaxq.nnx.quantize_model(Model(), "ternary", embeddings="ternary")


@pytest.fixture(scope="module")
def tree():
    layers = {
        "up": np.stack([weights(f"model.layers.{i}.up") for i in range(2)]),
        "down": np.stack(
            [weights(f"model.layers.{i}.down").T.reshape(3, 16, -1) for i in range(2)]
        ),
        "experts": np.stack([experts(0), experts(1)]),
    }
    body = {"embed_tokens": weights("model.embed_tokens"), "layers": layers}
    params = {"model": body, "lm_head": weights("lm_head").T}
    return jaxq.pack(forward, params, IDS, rules={"*": "ternary"})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "plain", tmp_path / "adapter")


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_logits(actual, adapter, tolerance=1e-5):
    expected = BASE[f"logits.{adapter}"]
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def settings_of(folder):
    return json.loads((folder / CONFIG).read_text())


def change_settings(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(settings_of(folder) | changes))


def change_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / WEIGHTS)


def keep_only(folder, part):
    tensors = {name: t for name, t in sorted(load_file(folder / WEIGHTS).items()) if part in name}
    save_file(tensors, folder / WEIGHTS)
    return tensors


def whole_name(path, index):
    name = ".".join([*path.split("/"), *map(str, index)])
    return name if path == "lm_head" else f"model.{name}"


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_model_and_a_tree_compute_what_peft_does(model, tree, adapter):
    assert_logits(load_lora(DATA / adapter, model)(IDS), adapter)
    assert_logits(RUN(load_lora(DATA / adapter, tree), IDS), adapter)
    assert not nnx.state(model, nnx.LoRAParam)


def test_merging(model, tree):
    merged = load_lora(DATA / "plain", tree, merge=True, format="int8")
    assert merged["model"]["layers"]["up"].matrix.format == "int8"
    assert merged["lm_head"] is tree["lm_head"]
    assert_logits(RUN(merged, IDS), "plain", 0.01)
    ours = load_lora(DATA / "plain", model, merge=True, format="int8")
    later = jaxq.nnx.merge_lora(load_lora(DATA / "plain", model), "int8")
    np.testing.assert_array_equal(ours(IDS), later(IDS))


def test_float_weights_get_the_update_added():
    assert_logits(load_lora(DATA / "embedding", Model(), merge=True)(IDS), "embedding")
    with pytest.warns(UserWarning, match="save_lora will not write it: layers/0/up") as caught:
        assert_logits(load_lora(DATA / "rslora", Model())(IDS), "rslora")
    assert caught[0].filename == __file__


def test_leaves_as_read_gives_them_and_float_ones_either_way_round():
    def own(layer, part):
        return f"model.layers.{layer}.{part}"

    names = [own(layer, part) for layer in range(2) for part in ("up", "down")]
    bare = [jaxq.quantize(weights(name).T, "ternary") for name in names[:2]]
    leaves = bare[0], bare[1].T, weights(names[2]), weights(names[3]).T
    tree = {f"{name}.weight": leaf for name, leaf in zip(names, leaves, strict=True)}
    merged = load_lora(DATA / "plain", tree, merge=True, format="int8")
    assert [type(merged[f"{name}.weight"]) for name in names[:2]] == list(map(type, leaves[:2]))
    factors = load_file(DATA / "plain" / WEIGHTS)
    for name, flips in zip(names, (True, False, False, True), strict=True):
        a, b = (factors[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
        leaf = merged[f"{name}.weight"]
        matrix = leaf if flips else leaf.T
        matrix = jaxq.dequantize(matrix) if isinstance(matrix, jaxq.QArray) else matrix
        np.testing.assert_allclose(matrix.T, weights(name) + 2.5 * b @ a, atol=4e-3)


def test_linen_s_layers_take_adapters(folder):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(48, use_bias=False, name="up")(x)

    factors = keep_only(folder, UP)
    x, w = weights("lm_head")[:8], weights("model.layers.0.up").T
    net, variables = jaxq.linen.quantize_model(
        Net(), {"params": {"up": {"kernel": w}}}, "ternary", x
    )
    update = 2.5 * factors[f"{UP}.lora_B.weight"] @ factors[f"{UP}.lora_A.weight"]
    adapted = load_lora(folder, variables)
    own = jaxq.linen.Dense(48, use_bias=False).apply({"params": adapted["params"]["up"]}, x)
    for y in (net.apply(adapted, x), own):
        oracle.assert_product(y, x, w + update.T)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_saving_gives_peft_s_files_back(model, tree, tmp_path, adapter):
    theirs, rslora = load_file(DATA / adapter / WEIGHTS), adapter == "rslora"
    theirs = {name: tensor for name, tensor in theirs.items() if "base_layer" not in name}
    save_lora(tmp_path, load_lora(DATA / adapter, model), names=whole_name, rslora=rslora)
    np.testing.assert_equal(load_file(tmp_path / WEIGHTS), theirs)
    ours, expected = settings_of(tmp_path), settings_of(DATA / adapter)
    for setting in ("peft_type", "r", "lora_alpha", "use_rslora", "ensure_weight_tying"):
        assert ours[setting] == expected[setting]
    assert ours["alpha_pattern"] == ({r"^model\.layers\.1\.down": 1.5} if rslora else {})

    save_lora(tmp_path / "tree", load_lora(DATA / adapter, tree), task_type="CAUSAL_LM")
    assert load_file(tmp_path / "tree" / WEIGHTS).keys() == theirs.keys()
    assert_logits(load_lora(tmp_path / "tree", model)(IDS), adapter)


def test_add_lora_counts_alpha_as_rslora_does(model, tmp_path):
    tuned = jaxq.nnx.add_lora(model, 4, alpha=6, rslora=True, layers="lm_head", rngs=nnx.Rngs(0))
    assert tuned.lm_head.lora_scale == 3
    for rslora, alpha in ((True, 6), (False, 12)):
        save_lora(tmp_path, tuned, rslora=rslora)
        assert settings_of(tmp_path)["lora_alpha"] == alpha


@pytest.mark.parametrize("adapter", ["rslora", "embedding"])
def test_a_tree_s_adapters_go_through_save_and_load(tree, tmp_path, adapter):
    adapted = load_lora(DATA / adapter, tree)
    jaxq.save(tmp_path / "tree", adapted)
    for like in (None, tree, adapted):
        loaded = jaxq.load(tmp_path / "tree", like)
        assert jax.tree.structure(loaded) == jax.tree.structure(adapted)
        assert_logits(RUN(loaded, IDS), adapter)


def test_a_tree_s_adapters_have_gradients(tree):
    head = load_lora(DATA / "embedding", tree)["lm_head"]
    x = weights("lm_head")[:8]

    def gradient(fn):
        def loss(b):
            return jaxq.accelerate(fn)(dataclasses.replace(head, lora_b=b), x).sum()

        return jax.grad(loss)(head.lora_b)

    expected = 1.5 * (x @ head.lora_a).T @ np.ones((8, 64))
    np.testing.assert_allclose(gradient(lambda w, x: x @ w), expected, atol=1e-5)
    assert not gradient(lambda w, x: x @ jax.lax.stop_gradient(w)).any()
    custom = jax.custom_jvp(lambda w, x: x @ w)
    custom.defjvp(lambda primals, tangents: jax.jvp(lambda w, x: x @ w, primals, tangents))
    with pytest.warns(UserWarning, match="its adapter has no place"):
        np.testing.assert_allclose(gradient(custom), expected, atol=1e-5)


@meshes.in_both_modes
def test_an_axis_that_is_packed_first_for_its_shards(tmp_path, mode):
    """The channels are then in another order than PEFT's, which is the leaf's own."""

    def fn(params, x):
        return jnp.einsum("td,dgh->tgh", x, params["lm_head"])

    mesh, x = meshes.make_mesh(mode), weights("lm_head")[:8]
    w = meshes.place(weights("lm_head").T.reshape(32, 2, 32), mesh, None, None, "model")
    small = jaxq.pack(fn, {"lm_head": w}, x, format="ternary")
    assert small["lm_head"].folding.outputs == (2, 1)
    folder = shutil.copytree(DATA / "embedding", tmp_path / "head")
    factors = keep_only(folder, "head.lora")
    adapted = load_lora(folder, small)
    a, b = factors.values()
    y = jax.jit(jaxq.accelerate(fn))(adapted, x)
    oracle.assert_product(
        np.reshape(np.asarray(y), (8, 64)), x, (weights("lm_head") + 1.5 * b @ a).T
    )
    save_lora(tmp_path / "again", adapted)
    np.testing.assert_equal(load_file(tmp_path / "again" / WEIGHTS), factors)


def test_shard_map_splits_an_adapter_with_its_weights(tree):
    head, x = load_lora(DATA / "embedding", tree)["lm_head"], weights("lm_head")[:8]
    split = jax.P(None, "model")
    mesh = meshes.make_mesh(meshes.AUTO)
    fn = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    update = 1.5 * oracle.float64(head.lora_a) @ oracle.float64(head.lora_b)
    oracle.assert_product(jax.jit(jaxq.accelerate(fn))(head, x), x, weights("lm_head").T + update)
    assert "ternary" in jaxq.report(fn, head, x)


def test_a_module_that_went_through_pack(tmp_path):
    def fn(model, x):
        return model.lm_head(x)

    x = weights("lm_head")[:8]
    small = jaxq.pack(fn, nnx.Dict(lm_head=linear("lm_head")), x, format="ternary")
    with pytest.raises(ValueError, match="no packed layer to adapt"):
        jaxq.nnx.add_lora(small, rngs=nnx.Rngs(0))
    folder = shutil.copytree(DATA / "embedding", tmp_path / "head")
    a, b = keep_only(folder, "head.lora").values()
    y = jaxq.accelerate(fn)(load_lora(folder, small), x)
    oracle.assert_product(y, x, (weights("lm_head") + 1.5 * b @ a).T)


def test_an_embedding_that_may_be_the_head(tree, tmp_path):
    folder = shutil.copytree(DATA / "embedding", tmp_path / "tied")
    tensors, tied = load_file(folder / WEIGHTS), {"model": tree["model"]}
    with pytest.raises(ValueError, match="'lm_head' is none of the model's matrices"):
        load_lora(folder, tied)
    table, head = "base_model.model.model.embed_tokens.lora_embedding", "base_model.model.lm_head"
    pairs = zip("AB", "BA", strict=True)
    same = {f"{head}.lora_{a}.weight": tensors[f"{table}_{b}"].T.copy() for a, b in pairs}
    change_tensors(folder, same)
    change_settings(folder, ensure_weight_tying=True)
    save_lora(tmp_path, load_lora(folder, tied))
    assert settings_of(tmp_path)["ensure_weight_tying"]
    change_settings(folder, ensure_weight_tying=False)
    change_tensors(folder, {name: None for name in tensors if "lm_head" in name})
    with pytest.warns(UserWarning, match="is also the model's head"):
        load_lora(folder, tied)


def test_folders_as_people_have_them(tree, folder, tmp_path, monkeypatch):
    text = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 5.0, "some_new_feature": None})
    (folder / CONFIG).write_text(text, encoding="utf-8-sig")
    fake_hub.serve(monkeypatch, {"owner/adapter": folder}, tmp_path / "cache")
    for source in (f"{folder}/", folder / WEIGHTS, folder / CONFIG, "owner/adapter"):
        assert_logits(RUN(load_lora(source, tree), IDS), "plain")
    change_tensors(
        folder, {n: t.astype(jnp.bfloat16) for n, t in load_file(folder / WEIGHTS).items()}
    )
    assert_logits(RUN(load_lora(folder, tree), IDS), "plain", 0.01)


def test_other_names(model):
    moved = nnx.Dict(up=model.layers[0].up, down=model.layers[0].down, other=model.layers[1])
    with pytest.raises(ValueError, match=r"'model.layers.0.down' both fit 'down'; give names="):
        load_lora(DATA / "plain", moved)
    with pytest.raises(
        ValueError, match=r"fits 'a/model/layers/0/down' and 'b/model/layers/0/down'"
    ):
        load_lora(
            DATA / "plain", {key: {"model/layers/0/down": weights("lm_head")} for key in "ab"}
        )

    def names(path, index):
        return f"model.layers.{int('other' in path)}.{path.split('/')[-1]}" if not index else None

    expected = load_lora(DATA / "plain", model).layers[1].up.lora_a[...]
    np.testing.assert_array_equal(
        load_lora(DATA / "plain", moved, names=names).other.up.lora_a[...], expected
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"bias": "all"}, "sets bias='all'"),
        ({"modules_to_save": ["score"]}, "sets modules_to_save="),
        ({"target_parameters": ["experts.up"]}, "sets target_parameters="),
        ({"some_new_feature": 2}, "sets some_new_feature=2"),
        ({"r": 3}, "gives it rank 3"),
        ({"r": 0}, "r cannot be 0"),
        ({"lora_alpha": "5"}, "lora_alpha cannot be '5'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern cannot be"),
    ],
)
def test_settings_are_refused_by_name(tree, folder, changes, message):
    change_settings(folder, **changes)
    with pytest.raises(BadFileError, match=message):
        load_lora(folder, tree)


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("lora_B.weight", None, "needs lora_A.weight and lora_B.weight, but has lora_A.weight"),
        ("lora_B.bias", np.zeros(48, np.float32), "lora_B.bias' is no part of"),
        ("lora_A.weight", np.zeros((2, 32, 1), np.float32), "not a matrix of floats"),
        ("lora_A.weight", np.full((2, 32), np.nan, np.float32), "holds NaN"),
        ("lora_A.weight", np.zeros((2, 33), np.float32), r"for a matrix of \(33, 48\)"),
    ],
)
def test_tensors_are_refused_by_name(tree, folder, part, tensor, message):
    change_tensors(folder, {f"{UP}.{part}": tensor})
    with pytest.raises(ValueError, match=message):
        load_lora(folder, tree)


def test_other_bad_input(model, tree, folder):
    with pytest.raises(BadFileError, match="sets use_dora=True"):
        load_lora(DATA / "dora", tree)
    with pytest.raises(ValueError, match="has an adapter already"):
        load_lora(folder, load_lora(folder, model))
    with pytest.raises(ValueError, match="needs merge=True"):
        load_lora(folder, tree, format="int8")
    with pytest.raises(TypeError, match="concrete model"):
        load_lora(folder, jax.eval_shape(lambda: tree))
    with pytest.raises(TypeError, match=r"through jaxq\.accelerate"):
        jnp.asarray(load_lora(folder, tree)["model"]["layers"]["up"])
    with pytest.raises(ValueError, match="no adapter to save"):
        save_lora(folder, tree)
    with pytest.raises(ValueError, match=r"'stack'\[0\] has no name for PEFT"):
        save_lora(folder, {"stack": load_lora(folder, tree)["model"]["layers"]["up"]})
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="safe_serialization=True"):
        load_lora(folder, tree)
