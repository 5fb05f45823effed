"""`save` and `load` on NNX models, and with shardings."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.nnx
import oracle

IDS = np.array([[3, 0, 19]])


class Model(nnx.Module):
    def __init__(self, width=32):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(20, 32, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(3)])
        self.layers[2].kernel = self.layers[1].kernel
        self.again = self.layers[0]
        self.heads = nnx.LinearGeneral(32, (2, width // 2), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for layer in (*self.layers, self.again):
            x = layer(x)
        return self.dropout(self.embed.attend(self.heads(x).reshape(x.shape)))


def run(model):
    return nnx.jit(lambda model: model(IDS))(nnx.clone(model))


def contents(model):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(plain, nnx.state(model))


def assert_same_model(actual, expected):
    assert jax.tree.structure(contents(actual)) == jax.tree.structure(contents(expected))
    jax.tree.map(oracle.assert_same_bits, contents(actual), contents(expected))


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def small(model):
    small = jaxq.nnx.quantize_model(model, "int8", activations="int8")
    sparse = oracle.sparse_weights(np.random.default_rng(0), (32, 32))
    jaxq.nnx.set_weights(small.layers[0], sparse.qw)
    return small


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_an_abstract_float_model_becomes_the_quantized_one(small, path):
    jaxq.save(path, small)
    like = nnx.eval_shape(Model)
    loaded = jaxq.load(path, like=like)
    assert_same_model(loaded, small)
    oracle.assert_same_bits(run(loaded), run(small))
    assert loaded.again is loaded.layers[0]
    assert loaded.layers[2].kernel is loaded.layers[1].kernel
    assert type(like.heads) is nnx.LinearGeneral
    assert isinstance(like.heads.bias.get_value(), jax.ShapeDtypeStruct)


def test_the_files_formats_replace_those_of_like(small, path):
    jaxq.save(path, small)
    like = jaxq.nnx.quantize_model(nnx.eval_shape(Model), "fp8")
    assert_same_model(jaxq.load(path, like=like), small)


def test_a_state_and_a_model_are_interchangeable(small, path):
    jaxq.save(path, nnx.state(small))
    assert_same_model(jaxq.load(path, like=nnx.eval_shape(Model)), small)
    jaxq.save(path, small)
    state = jaxq.load(path, like=nnx.state(small))
    assert isinstance(state, nnx.State)
    assert_same_model(nnx.merge(nnx.graphdef(small), state), small)


def test_without_like_a_model_is_a_nest_of_dicts(small, path):
    jaxq.save(path, small)
    kernel = jaxq.load(path)["heads"]["kernel"]
    assert (kernel.shape, kernel.activations) == ((32, 2, 16), "int8")
    assert jaxq.load(path)["layers"][1]["bias"].shape == (32,)


def test_models_inside_a_tree_and_layers_that_quantizing_untied(model, path):
    untied = jaxq.nnx.quantize_model(model, "int8", rules={"layers/1": None, "layers/2": "int8"})
    jaxq.save(path, {"float": model, "mixed": untied, "step": 3})
    like = nnx.eval_shape(Model)
    loaded = jaxq.load(path, like={"float": like, "mixed": like, "step": 0})
    assert loaded["step"] == 3
    assert_same_model(loaded["float"], model)
    assert_same_model(loaded["mixed"], untied)


def test_a_bare_layer_a_stack_of_layers_and_experts(rng, path):
    def stacked():
        keys = jax.random.split(jax.random.key(0))
        return nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

    def experts():
        return jaxq.nnx.Experts(2, 32, 32, rngs=nnx.Rngs(0))

    qw = oracle.random_weights(rng, (2, 32, 32), oracle.Scheme("int8", -1)).qw
    layers = stacked()
    jaxq.nnx.set_weights(layers, qw)
    for layer, make in [(layers, stacked), (jaxq.nnx.Experts.from_weights(qw), experts)]:
        jaxq.save(path, layer)
        assert_same_model(jaxq.load(path, like=nnx.eval_shape(make)), layer)


def test_a_bare_qarray_becomes_the_kernel_of_a_layer_that_contracts_its_k(rng, path):
    w, x = (
        oracle.random_weights(rng, (32, 32), oracle.Scheme("int8", -1)),
        oracle.normal(rng, (1, 32)),
    )
    jaxq.save(path, {"kernel": w.qw})
    linear = nnx.eval_shape(lambda: nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(0)))
    oracle.assert_product(jaxq.load(path, like=linear)(x), x, w.dense)
    jaxq.save(path, {"embedding": w.qw})
    with pytest.raises(ValueError, match=r"'embedding' was packed as a matrix \[K, N\], but its"):
        jaxq.load(path, like=nnx.eval_shape(lambda: nnx.Embed(32, 32, rngs=nnx.Rngs(0))))


def test_adapters_with_their_model_and_alone(small, path):
    tuned = jaxq.nnx.add_lora(small, rank=2, rngs=nnx.Rngs(1))
    jaxq.save(path, tuned)
    assert_same_model(jaxq.load(path, like=nnx.eval_shape(lambda: nnx.clone(tuned))), tuned)
    assert_same_model(jaxq.load(path, like=small), tuned)
    jaxq.save(path, nnx.state(tuned, nnx.LoRAParam))
    fresh = jaxq.nnx.add_lora(small, rank=2, rngs=nnx.Rngs(2))
    nnx.update(fresh, jaxq.load(path, like=nnx.state(fresh, nnx.LoRAParam)))
    assert_same_model(fresh, tuned)


def test_another_model_is_refused(model, small, path):
    jaxq.save(path, small)
    with pytest.raises(ValueError, match=r"'heads/kernel' has shape \(32, 2, 16\) in the file"):
        jaxq.load(path, like=nnx.eval_shape(lambda: Model(width=64)))
    jaxq.save(path, model)
    with pytest.raises(ValueError, match="is a float32 array in the file, but a PackedKernel"):
        jaxq.load(path, like=small)


def test_bad_shardings_are_refused(path):
    jaxq.save(path, {"a": np.ones(2, np.float32)})
    sharding = jax.device_put(0).sharding
    with pytest.raises(ValueError, match="shardings names 'b', which is not in the file"):
        jaxq.load(path, shardings={"b": sharding})
    with pytest.raises(TypeError, match="'a' is a str"):
        jaxq.load(path, shardings={"a": "model"})


ON_TWO_DEVICES = """
import sys
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from flax import nnx
import jaxq, jaxq.nnx, oracle
from jaxq.sharding import sharding_of

path, rng = sys.argv[1], np.random.default_rng(0)
mesh = jax.make_mesh((2,), ("x",))
on = lambda *spec: jax.NamedSharding(mesh, jax.P(*spec))
shard_shape = lambda qw: sharding_of(qw).shard_shape(qw.shape)
tiles, sparse = oracle.random_weights(rng, (128, 32)).qw, oracle.sparse_weights(rng, (40, 32)).qw
jaxq.save(path, {"w": tiles, "rest": {"s": sparse, "b": np.ones((2, 4), np.float32)}})
original = open(path, "rb").read()

tree = jaxq.load(path, shardings={"w": on("x"), "rest": on(None, "x")})
assert shard_shape(tree["w"]) == (64, 32) and shard_shape(tree["rest"]["s"]) == (40, 16)
assert tree["rest"]["b"].sharding == on(None, "x")
assert shard_shape(jaxq.load(path, like=tree)["w"]) == (64, 32)
by_leaf = jax.tree.map(lambda leaf: leaf.sharding, tree)
assert shard_shape(jaxq.load(path, shardings=by_leaf)["rest"]["s"]) == (40, 16)
with jax.set_mesh(mesh):
    assert shard_shape(jaxq.load(path, shardings={"w": jax.P(None, "x")})["w"]) == (128, 16)
    jaxq.save(path, tree)
assert open(path, "rb").read() == original

like = nnx.eval_shape(lambda: nnx.Embed(32, 128, rngs=nnx.Rngs(0)))
embed = nnx.clone(like)
jaxq.nnx.set_weights(embed, tiles)
jaxq.save(path, embed)
embed = jaxq.load(path, like=like, shardings={"embedding": on("x")})
assert shard_shape(embed.embedding.matrix) == (128, 16)
assert shard_shape(jaxq.load(path, like=embed).embedding.matrix) == (128, 16)
"""


def test_shardings_follow_logical_axes_and_leave_no_trace_in_a_file(path):
    folders = [
        str(Path(jaxq.__file__).parents[1]),
        str(Path(__file__).parent),
        str(Path(__file__).parents[1] / "support"),
    ]
    source = f"import sys; sys.path[:0] = {folders!r}\n{ON_TWO_DEVICES}"
    command = [sys.executable, "-P", "-c", source, path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
