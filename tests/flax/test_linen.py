"""Linen layers and converted models, against Flax's own in float64 on the dequantized weights."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization, traverse_util
from flax.core import freeze

import jaxq.linen
from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq.linen import pack_variables, quantize_model
from oracle import SUB1, Call, Scheme, float64, normal, random_weights, tolerance, weights_of

WIDTH = 32
KEY = jax.random.key(0)


def is_kernel(node):
    return isinstance(node, Kernel)


def draw(rng, model, *inputs):
    """Variables from NumPy, which compiles nothing and leaves no bias at zero."""
    shapes = jax.eval_shape(model.init, KEY, *inputs)
    return jax.tree.map(lambda leaf: normal(rng, leaf.shape) / np.float32(WIDTH**0.5), shapes)


def schemes(variables):
    flat = traverse_util.flatten_dict(nn.unbox(variables["params"]), sep="/")
    return {path: str(leaf.scheme) for path, leaf in flat.items() if is_kernel(leaf)}


def dequantized(variables):
    def unpack(leaf):
        if not is_kernel(leaf):
            return float64(leaf)
        order = leaf.folding.batch + leaf.folding.inputs + leaf.folding.outputs
        dense = weights_of(leaf.matrix).dense.reshape(leaf.stack_shape + leaf.folding.sizes(order))
        return np.moveaxis(dense, range(-len(order), 0), np.subtract(order, len(order)))

    return jax.tree.map(unpack, variables, is_leaf=is_kernel)


def assert_same_function(small, packed, model, x, layers=1):
    y, weights = jax.jit(small.apply)(packed, x), dequantized(packed)
    with jax.enable_x64():
        exact = np.asarray(jax.jit(model.apply)(weights, x if x.dtype == np.int32 else float64(x)))
    assert (y.shape, y.dtype) == (exact.shape, np.float32)
    assert np.linalg.norm(y - exact) <= layers * tolerance(y.dtype) * np.linalg.norm(exact)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        heads = nn.DenseGeneral((2, WIDTH // 2), name="up")(x)
        return x + nn.DenseGeneral(WIDTH, axis=(-2, -1), name="down")(jnp.tanh(heads)), None


class Model(nn.Module):
    def setup(self):
        self.embed = nn.Embed(WIDTH, WIDTH)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        self.layers = nn.scan(nn.remat(Block), **options)()
        self.mix = nn.Einsum((WIDTH, WIDTH), "...k,nk->...n")
        self.out = nn.jit(nn.Dense)(WIDTH)

    def __call__(self, tokens):
        return self.embed.attend(self.encode(tokens))

    def encode(self, tokens):
        return self.out(self.mix(self.layers(self.embed(tokens), None)[0]))


TOKENS = np.arange(16, dtype=np.int32).reshape(2, 8)


@pytest.fixture(scope="module")
def variables():
    return draw(np.random.default_rng(0), Model(), TOKENS)


@pytest.fixture(scope="module")
def converted(variables):
    return quantize_model(Model(), variables, "int8", TOKENS)


def test_a_model_with_scan_remat_jit_and_a_tied_head(converted):
    small, packed = converted
    assert isinstance(small, Model)
    kernels = ["layers/down/kernel", "layers/up/kernel", "mix/kernel", "out/kernel"]
    assert schemes(packed) == dict.fromkeys(["embed/embedding", *kernels], "int8")
    assert packed["params"]["layers"]["up"]["kernel"].matrix.shape == (2, WIDTH, WIDTH)
    assert_same_function(small, packed, Model(), TOKENS, layers=7)


def test_other_ways_to_call_the_model(converted):
    small, packed = pickle.loads(pickle.dumps(converted))
    calls = [
        lambda: small.apply(packed, TOKENS, method="encode"),
        lambda: small.apply(packed, TOKENS, method=Model.encode),
        lambda: small.apply(packed, TOKENS, method=lambda m, ids: m.embed(ids)),
        lambda: small.bind(packed).encode(TOKENS),
        lambda: nn.Sequential([small]).apply({"params": {"layers_0": packed["params"]}}, TOKENS),
    ]
    assert {jax.eval_shape(call).shape for call in calls} == {(2, 8, WIDTH)}


def test_rules_and_the_table_on_abstract_variables(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    tokens = jax.ShapeDtypeStruct(TOKENS.shape, TOKENS.dtype)
    blank = jax.eval_shape(Model().init, KEY, tokens)
    rules = {"*/down": "fp8", "out": None}
    _, packed = quantize_model(Model(), freeze(blank), "int4", tokens, rules=rules, verbose=True)
    assert list(schemes(packed).values()) == ["int8", "fp8", "int4/128", "int4/128"]
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "out 32x32 float: skipped 4.1 kB 4.1 kB" in rows
    with pytest.raises(ValueError, match=r"matches no Dense.*did you mean '\*/down'"):
        quantize_model(Model(), blank, "int4", tokens, rules={"down": None})
    with pytest.raises(TypeError, match=r"pass \{'params': params\}"):
        quantize_model(Model(), blank["params"], "int4", tokens)
    with pytest.raises(TypeError, match="sample inputs"):
        quantize_model(Model(), blank, "int4")


def test_attention_and_a_scanned_layer():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1)(x, deterministic=not train)
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.vmap(nn.Dense, **options)(WIDTH, name="each")(x)

    x = jnp.zeros((3, 4, WIDTH))
    blank = jax.eval_shape(lambda: Net().init(KEY, x, False))
    small, packed = quantize_model(Net(), blank, "int8", x, apply_kwargs={"train": True})
    assert len(schemes(packed)) == 5
    assert packed["params"]["each"]["kernel"].matrix.shape == (3, WIDTH, WIDTH)
    assert jax.eval_shape(lambda v: small.apply(v, x, False), packed).shape == x.shape


def signs(tree):
    return jax.tree.map(jnp.sign, tree)


class Doubled(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubled(8), "Doubled overrides __call__"),
        (lambda: nn.Dense(8, dot_general=functools.partial(jax.lax.dot_general)), "custom dot"),
        (lambda: nn.WeightNorm(nn.Dense(8)), "a norm rewrites"),
        (lambda: nn.map_variables(nn.Dense, "params", signs, mutable=True)(8), "map_variables may"),
    ],
)
def test_layers_with_another_meaning_stay_float(build, reason):
    model, x = nn.Sequential([build(), nn.Dense(8)]), jnp.zeros((2, WIDTH))
    with pytest.warns(UserWarning, match=reason):
        _, packed = quantize_model(model, jax.eval_shape(model.init, KEY, x), "int8", x)
    assert list(schemes(packed)) == ["layers_1/kernel"]


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Dense", {"features": WIDTH}, (8, WIDTH)),
        ("DenseGeneral", {"features": (4, 8), "axis": (3, 1), "batch_dims": (0,)}, (2, 4, 5, 8)),
    ],
)
def test_layers_draw_the_kernel_that_flax_would(rng, name, options, shape):
    def init(key, shape, dtype):
        return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)

    options = options | {"kernel_init": init, "bias_init": init}
    layer, plain = getattr(jaxq.linen, name)(format="int8", **options), getattr(nn, name)(**options)
    x = normal(rng, shape)
    packed, floats = jax.jit(lambda: (layer.init(KEY, x), plain.init(KEY, x)))()
    for found, drawn in zip(*map(jax.tree.leaves, (dequantized(packed), floats)), strict=True):
        assert np.linalg.norm(found - drawn) < 0.01 * np.linalg.norm(drawn)
    assert_same_function(layer, packed, plain, x)


def test_layers_refuse_what_they_cannot_do():
    x = jnp.zeros((2, WIDTH))

    def init(layer):
        return jax.eval_shape(layer.init, KEY, x)

    with pytest.raises(TypeError, match="write format='int8'"):
        init(jaxq.linen.Dense(8, "int8"))
    with pytest.raises(ValueError, match="custom promote_dtype"):
        init(jaxq.linen.Dense(8, promote_dtype=print))
    layer = jaxq.linen.Dense(8, format="int8", dtype=jnp.bfloat16)
    assert jax.eval_shape(layer.apply, init(layer), x).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"kernel of shape \(32, 8\).*needs \(32, 9\)"):
        jax.eval_shape(layer.clone(features=9).apply, init(layer), x)
    with pytest.warns(UserWarning, match="given a float kernel"):
        jax.eval_shape(layer.apply, init(nn.Dense(8)), x)
    assert schemes(quantize_model(layer, init(nn.Dense(8)), "int8", x)[1]) == {"kernel": "int8"}
    with pytest.raises(ValueError, match="no trainable quantized kernel"):
        pack_variables(init(layer))


def test_a_trainable_model_packs_to_the_same_outputs(variables, converted):
    small, latent = quantize_model(Model(), variables, "int8", TOKENS, trainable=True)
    assert isinstance(latent["params"]["out"]["kernel"], TrainableKernel)
    packed = pack_variables(latent)
    jax.tree.map(np.testing.assert_array_equal, packed, converted[1])

    def value_and_grad(model, variables):
        loss = jax.value_and_grad(lambda v: jnp.square(model.apply(v, TOKENS)).mean())
        with jax.default_matmul_precision("highest"):
            return jax.device_get(jax.tree.leaves(jax.jit(loss)(variables)))

    found, weights = value_and_grad(small, latent), dequantized(packed)
    with jax.enable_x64():
        expected = value_and_grad(Model(), weights)
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_annotated_layer_in_a_scan(trainable):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.ones, (None, "model"))
            layer = jaxq.linen.Dense(WIDTH, format="int8", trainable=trainable, kernel_init=init)
            return layer(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(Step, metadata_params={nn.PARTITION_NAME: "depth"}, **options)()
    x = jnp.zeros((2, WIDTH))
    packed = jax.eval_shape(model.init, KEY, x, None)
    packed = pack_variables(packed) if trainable else packed
    box = packed["params"]["Dense_0"]["kernel"]
    assert isinstance(box.value, PackedKernel)
    assert (box.value.shape, box.names) == ((3, WIDTH, WIDTH), ("depth", None, "model"))
    assert box.get_partition_spec().value.matrix.channel_scales == jax.P("depth", "model")
    assert jax.eval_shape(model.apply, packed, x, None)[0].shape == x.shape


def test_layers_take_a_bare_qarray_and_quantize_activations_for_it(rng):
    weights, x = random_weights(rng, (WIDTH, WIDTH), Scheme("int8", -1)), normal(rng, (8, WIDTH))
    layer = jaxq.linen.DenseGeneral((4, 8), use_bias=False, activations="int8")
    variables = {"params": {"kernel": weights.qw}}
    y = jax.jit(layer.apply)(variables, x)
    assert Call(x, weights, activations="int8").mismatch(np.asarray(y).reshape(x.shape)) is None
    with pytest.warns(UserWarning, match="its kernel is already QArray"):
        quantize_model(layer, variables, "int4", x)
    with pytest.raises(ValueError, match=r"'kernel' is QArray.* needs \(32, 8\)"):
        layer.clone(features=8).apply(variables, x)
    with pytest.raises(ValueError, match="'fp8' cannot be used with int8 weights"):
        layer.clone(activations="fp8").apply(variables, x)
    with pytest.raises(TypeError, match="as `like`"):
        layer.apply({"params": {"kernel": {"weights": x}}}, x)


def test_flax_s_serialization_and_jaxq_s_files(rng, variables, converted, tmp_path):
    def through_bytes(tree, like):
        return serialization.from_bytes(like, serialization.to_bytes(tree))

    _, latent = quantize_model(Model(), variables, "int8", TOKENS, trainable=True)
    bare = [random_weights(rng, (WIDTH, WIDTH), scheme).qw for scheme in (SUB1, Scheme("fp8", -1))]
    tree = {"packed": converted[1], "latent": latent, "bare": bare}
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)
    jaxq.save(tmp_path / "file", tree)
    for restored in (through_bytes(tree, like), jaxq.load(tmp_path / "file", like=like)):
        jax.tree.map(np.testing.assert_array_equal, restored, tree)
    with pytest.raises(ValueError, match=r"holds .*int8.* but needs .*fp8"):
        through_bytes(converted[1]["params"]["out"]["kernel"].matrix, bare[1])
    with pytest.raises(ValueError, match="was not saved from a PackedKernel"):
        through_bytes(variables, converted[1])
