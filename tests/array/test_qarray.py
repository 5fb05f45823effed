"""QArray as a pytree, and `stack`."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq._src.runtime.native import LAYOUT_VERSION
from oracle import (
    BF16,
    F32,
    FORMATS,
    Scheme,
    abstract_qarray,
    assert_product,
    assert_same_bits,
    normal,
    random_weights,
)

WITH_ZEROS = Scheme(symmetric=False)
LEAVES = ["codes", "channel_scales", "group_scales", "zeros"]
CONSUMERS = {
    "matmul": lambda qw: np.ones((2, 200), F32) @ qw,
    "dequantize": jaxq.dequantize,
    "to_codes": jaxq.to_codes,
    "stack": lambda qw: jaxq.stack([qw]),
}


def test_attributes(rng):
    qw = random_weights(rng, (2, 100, 40), WITH_ZEROS).qw
    assert (qw.shape, qw.ndim, qw.format) == ((2, 100, 40), 3, "int4")
    assert qw.nbytes == 2 * (128 * 48 // 2 + 40 * 4 + 2 * 4 * 48 * 2)  # Padded to 128 by 48.
    assert qw.bits_per_weight == 8 * qw.nbytes / 8000
    assert repr(qw) == "QArray(int4[2, 100, 40], groups of 32, with zeros)"


def test_is_immutable():
    with pytest.raises(AttributeError):
        abstract_qarray((64, 16)).group_size = 64


def test_leaf_keys_carry_the_layout_version():
    leaves = jax.tree.leaves_with_path(abstract_qarray((200, 40), symmetric=False))
    assert [path[0].key for path, _ in leaves] == [f"{name}_v{LAYOUT_VERSION}" for name in LEAVES]


def test_leaves_may_be_placeholders():
    axes = jax.tree.map(lambda _: 0, abstract_qarray((64, 16)))
    assert repr(axes) == "QArray(int4[?], groups of 128)"


@pytest.mark.parametrize(
    "journey",
    [
        pytest.param(jax.jit(lambda qw: qw), id="jit"),
        pytest.param(jax.device_get, id="numpy"),
        pytest.param(lambda qw: pickle.loads(pickle.dumps(qw)), id="pickle"),
        pytest.param(lambda qw: jax.lax.cond(True, lambda: qw, lambda: qw), id="cond"),
    ],
)
def test_survives(rng, journey):
    weights, x = random_weights(rng, (100, 40), WITH_ZEROS), normal(rng, (3, 100))
    qw = journey(weights.qw)
    assert jax.tree.structure(qw) == jax.tree.structure(weights.qw)
    assert_product(x @ qw, x, weights.dense)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_pickled(rng, format):
    qw = random_weights(rng, (100, 40), Scheme(format)).qw
    loaded = pickle.loads(pickle.dumps(qw))
    assert loaded.codec is qw.codec
    jax.tree.map(assert_same_bits, loaded, qw)


def test_leaves_sliced_at_tile_edges_are_a_shard(rng):
    weights, x = random_weights(rng, (256, 64), WITH_ZEROS), normal(rng, (3, 128))
    qw = jax.device_get(weights.qw)
    shard = dataclasses.replace(
        qw,
        codes=qw.codes[2:, 1:3],
        channel_scales=qw.channel_scales[16:48],
        group_scales=qw.group_scales[4:, 16:48],
        zeros=qw.zeros[4:, 16:48],
    )
    assert shard.shape == (128, 32)
    assert_product(x @ shard, x, weights.dense[128:, 16:48])


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_a_tree_wide_cast_is_noticed(consumer):
    def cast(leaf):
        return leaf.astype(BF16) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    with pytest.raises(TypeError, match="channel_scales must be float32, got bfloat16"):
        jax.eval_shape(
            lambda qw: CONSUMERS[consumer](jax.tree.map(cast, qw)), abstract_qarray((200, 40))
        )


@pytest.mark.parametrize("name", LEAVES)
def test_damaged_leaves_are_noticed(name):
    qw = abstract_qarray((200, 40), group_size=32, symmetric=False)
    shape, dtype = getattr(qw, name).shape, getattr(qw, name).dtype

    def multiply(shape, dtype):
        damaged = dataclasses.replace(qw, **{name: jax.ShapeDtypeStruct(shape, dtype)})
        return jax.eval_shape(CONSUMERS["matmul"], damaged)

    with pytest.raises(TypeError, match=rf"qw\.{name} must be {dtype}"):
        multiply(shape, np.int32)
    shortened = [(*shape[:i], shape[i] - 1, *shape[i + 1 :]) for i in range(len(shape))]
    for wrong in [*shortened, shape[1:], (2, *shape)]:
        with pytest.raises(ValueError, match=r"qw\.\w+ (has shape|must be an array)"):
            multiply(wrong, dtype)


def test_stack(rng):
    layers, x = (
        [random_weights(rng, (100, 40), WITH_ZEROS) for _ in range(3)],
        normal(rng, (2, 100)),
    )
    stack = jaxq.stack([layer.qw for layer in layers])
    assert stack.shape == (3, 100, 40)
    assert_product(x @ stack, x, np.stack([layer.dense for layer in layers]))
    assert_product(x @ jax.tree.map(lambda leaf: leaf[1], stack), x, layers[1].dense)


@pytest.mark.parametrize(
    "change",
    [{"shape": (199, 40)}, {"shape": (200, 56)}, {"format": "int8"}, {"symmetric": False}],
    ids=str,
)
def test_stack_of_unlike_arrays(change):
    first, second = (abstract_qarray(**{"shape": (200, 40), **extra}) for extra in ({}, change))
    with pytest.raises(ValueError, match=r"arrays\[1\] is QArray"):
        jaxq.stack([first, second])


def test_stack_of_nothing_or_of_floats():
    with pytest.raises(ValueError, match="arrays is empty"):
        jaxq.stack([])
    with pytest.raises(TypeError, match=r"arrays\[0\] must be a QArray"):
        jaxq.stack([np.ones((4, 4))])
