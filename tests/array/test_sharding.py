"""Placing QArrays on a mesh, and making or reading them there."""

import jax
import numpy as np
import pytest
from jax import P

import jaxq
from jaxq._src.array.codes import dequantize_channels
from jaxq._src.ops.contraction import Folding
from jaxq.sharding import leaf_specs, sharding_of
from meshes import AUTO, EXPLICIT, assert_sharded, in_both_modes, make_mesh, place, run
from oracle import (
    F32,
    SUB1,
    Scheme,
    abstract_qarray,
    assert_product,
    assert_same_bits,
    normal,
    random_weights,
    sparse_weights,
    weights_of,
)

K, N = 256, 64


def own_part(qw, device):
    return jax.tree.map(
        lambda leaf: next(
            np.asarray(s.data) for s in leaf.addressable_shards if s.device == device
        ),
        qw,
    )


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int4", 128, False), Scheme("int8", -1, False), Scheme("lut4"), Scheme("nvfp4", 16)],
    ids=str,
)
def test_each_device_holds_its_block_of_the_matrix(rng, scheme):
    mesh, weights = make_mesh(AUTO), random_weights(rng, (2, K, N), scheme)
    qw = place(weights.qw, mesh, None, "model", "data")
    assert (qw.shape, qw.nbytes) == (weights.qw.shape, weights.qw.nbytes)
    assert sharding_of(qw) == jax.NamedSharding(mesh, P(None, "model", "data"))
    assert sharding_of(weights.qw) is None
    for device, block in sharding_of(qw).devices_indices_map(qw.shape).items():
        np.testing.assert_array_equal(weights_of(own_part(qw, device)).dense, weights.dense[block])
    alone = jaxq.shard(qw, jax.device_put(0, jax.devices()[1]).sharding)
    assert alone.codes.devices() == {jax.devices()[1]}


@in_both_modes
def test_a_shard_may_end_inside_a_group(rng, mode):
    """K is 107 groups of 128."""
    mesh, weights = make_mesh(mode), random_weights(rng, (13696, 16), Scheme("int4", 128, False))
    qw, x = place(weights.qw, mesh, "model"), normal(rng, (2, 13696))
    assert_sharded(qw, mesh, "model", None)
    for device, block in sharding_of(qw).devices_indices_map(qw.shape).items():
        np.testing.assert_array_equal(weights_of(own_part(qw, device)).dense, weights.dense[block])
    y, collectives = run(jaxq.matmul, place(x, mesh, None, "model"), qw)
    assert_product(y, x, weights.dense)
    assert {kind for kind, _ in collectives} == {"all-reduce"}


def test_sub1_pads_each_shard_to_the_longest(rng):
    mesh = make_mesh(AUTO)
    weights = sparse_weights(rng, (2, K, 24), share_of_zeros=np.linspace(0.6, 1, 24))
    halves = place(weights.qw, mesh, None, None, "model")
    quarters = place(halves, mesh, None, None, ("data", "model"))
    stacked = jaxq.stack(
        [halves, place(sparse_weights(rng, (2, K, 24), None, 0.2).qw, mesh, None, None, "model")]
    )
    restacked = jax.tree.map(lambda leaf: leaf[0], place(stacked, mesh, None, None, None, "model"))
    for qw in (halves, quarters, place(restacked, mesh, None, None, "model")):
        np.testing.assert_array_equal(weights_of(qw).dense, weights.dense)
        for device, block in sharding_of(qw).devices_indices_map(qw.shape).items():
            np.testing.assert_array_equal(
                weights_of(own_part(qw, device)).dense, weights.dense[block]
            )
    # No padding is left over from the split in halves.
    assert quarters.nbytes == place(weights.qw, mesh, None, None, ("data", "model")).nbytes


@in_both_modes
def test_traced_and_abstract_weights(rng, mode):
    mesh, weights = make_mesh(mode), random_weights(rng, (K, N))
    with jax.set_mesh(mesh):
        traced = jax.jit(lambda qw: jaxq.shard(qw, P("model", "data")))(jax.device_get(weights.qw))
        abstract = jaxq.shard(abstract_qarray((K, N)), P("model", "data"))
    assert_sharded(traced, mesh, "model", "data")
    assert_sharded(abstract, mesh, "model", "data")
    jax.tree.map(assert_same_bits, traced, weights.qw)


@pytest.mark.parametrize(
    ("shape", "options", "spec", "message"),
    [
        ((2880, 64), {}, ["model"], r"K over 4 .* 2816 or 3072 .* 3, 5, 9, 15, 45 devices"),
        ((256, 64), {"format": "int2"}, ["model"], r"512 \(any multiple of 512\)"),
        ((256, 40), {}, [None, "model"], r"along N .* size of 64 \(any multiple of 64\)"),
        ((6, 64, 16), {}, ["model"], "along axis 0 .* 4 or 8"),
        ((64, 16), {}, [None, None, "model"], "at most 2 axes"),
    ],
)
def test_a_bad_split_says_which_sizes_would_work(shape, options, spec, message):
    with pytest.raises(ValueError, match=message):
        place(abstract_qarray(shape, **options), make_mesh(AUTO, model=4), *spec)


def test_other_mistakes(rng):
    mesh, qw = make_mesh(AUTO, model=4), random_weights(rng, (K, N), SUB1).qw
    with pytest.raises(ValueError, match=r"along K .* No K would work: split N"):
        place(qw, mesh, "model")
    with pytest.raises(ValueError, match=r"along N .* 4 or 8"):
        place(random_weights(rng, (K, 6), SUB1).qw, mesh, None, "model")
    with pytest.raises(ValueError, match=r"jaxq\.shard first, outside jit"):
        jax.eval_shape(lambda qw: place(qw, mesh, None, "model"), qw)
    with pytest.raises(ValueError, match=r"jaxq\.shard first"):
        leaf_specs(qw, P(None, "model"), mesh)
    with pytest.raises(ValueError, match="no axis 'data'"):
        leaf_specs(qw, P(None, "data"), mesh)
    with pytest.raises(ValueError, match="needs a mesh"):
        jaxq.shard(qw, P())
    with pytest.raises(TypeError, match="must be a NamedSharding"):
        jaxq.shard(qw, "model")
    with pytest.raises(ValueError, match="any multiple of 256"):
        jaxq.quantize(place(normal(rng, (128, N)), mesh, "model"), "int4")


def test_a_kernel_s_spec_folds_as_the_kernel_does():
    heads_in, heads_out = Folding((8, 4, 2), inputs=(0,)), Folding((4, 2, 8), inputs=(0, 1))
    assert heads_in.fold_spec(P("data", "model")) == P("data", "model")
    assert heads_out.fold_spec(P("layers", "model", None, "data"), 4) == P(
        "layers", "model", "data"
    )


@pytest.mark.parametrize(
    ("mode", "scheme", "shape", "spec"),
    [
        (AUTO, Scheme("int4", 64), (K, N), (None, "model")),
        (EXPLICIT, Scheme("int4", 32, False), (K, N), ("data", "model")),
        (AUTO, Scheme("int8", -1), (K, 24), ("model", None)),
        (EXPLICIT, Scheme("ternary", 128), (2, K, N), ("data", None, "model")),
        (EXPLICIT, Scheme("lut4"), (2, K, N), ("data", None, "model")),
        (AUTO, Scheme("int3", 128), (384, N), ("model", None)),
        (EXPLICIT, SUB1, (2048, N), (None, "model")),
    ],
    ids=str,
)
def test_quantize_keeps_the_sharding_and_matches_one_device(rng, mode, scheme, shape, spec):
    # Rows whose size differs from shard to shard would make a search of one shard choose otherwise.
    sizes = np.repeat(rng.uniform(0.1, 1, (*shape[:-1], 2)), shape[-1] // 2, axis=-1)
    mesh, w = make_mesh(mode), (normal(rng, shape) * sizes).astype(F32)
    options = {"group_size": scheme.group_size, "symmetric": scheme.symmetric}
    qw = jaxq.quantize(place(w, mesh, *spec), scheme.format, **options)
    assert_sharded(qw, mesh, *spec)
    alone = jaxq.quantize(w, scheme.format, **options)
    assert np.isclose(weights_of(qw).dense, weights_of(alone).dense, 1e-3, 1e-5).mean() > 0.99


def test_quantize_under_jit_moves_no_floats_between_channel_shards(rng):
    mesh = make_mesh(EXPLICIT)
    w = place(normal(rng, (K, N)), mesh, None, "model")
    qw, collectives = run(lambda w: jaxq.quantize(w, "int4"), w)
    assert_sharded(qw, mesh, None, "model")
    assert collectives == [("all-reduce", "f32")]  # The rows' mean squares.


@in_both_modes
def test_reading_and_packing_sharded_weights(rng, mode):
    mesh, weights = make_mesh(mode), random_weights(rng, (K, N), Scheme("int4", 32, False))
    qw, x = place(weights.qw, mesh, "data", "model"), normal(rng, (4, K))
    dense, collectives = run(jaxq.dequantize, qw)
    assert collectives == []
    assert_sharded(dense, mesh, "data", "model")
    assert_product(x @ np.asarray(dense), x, weights.dense)

    channels = np.int32([[0, 63], [17, 40]])
    rows, collectives = run(
        dequantize_channels, place(qw, mesh, None, "model"), place(channels, mesh, "data")
    )
    assert_same_bits(rows, np.asarray(dense).T[channels])
    assert {kind for kind, _ in collectives} == {"all-reduce"}

    codes, scales, zeros = jaxq.to_codes(qw)
    again = jaxq.from_codes(codes, scales, "int4", zeros)
    assert_sharded(again, mesh, "data", "model")
    jax.tree.map(assert_same_bits, again, weights.qw)


@pytest.mark.parametrize("format", ["lut4", "nvfp4"])
def test_a_table_or_a_tensor_scale_is_recovered_from_sharded_floats(rng, format):
    mesh, weights = make_mesh(EXPLICIT), random_weights(rng, (K, N), Scheme(format))
    codes, scales, _ = jaxq.to_codes(place(weights.qw, mesh, "data", "model"))
    qw = jaxq.from_codes(codes, scales, format)
    assert_sharded(qw, mesh, "data", "model")
    np.testing.assert_array_equal(weights_of(qw).dense, weights.dense)
