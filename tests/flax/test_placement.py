"""Where a converted model lies: devices, meshes, Flax's annotations, and kernels in pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxq.linen
from jaxq._src.accelerate import packing
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize import pieces
from jaxq._src.quantize.rules import Scheme
from jaxq.nnx import Experts, Linear, add_lora, merge_lora, quantize_model
from meshes import AUTO, EXPLICIT, assert_sharded, in_both_modes, make_mesh
from oracle import assert_product, normal, sparse_weights, weights_of

K, N = 128, 32


def annotated(*names, **metadata):
    def init(key, shape, dtype):
        return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)

    return nnx.with_partitioning(init, names, **metadata)


def tensor_parallel():
    options = {"use_bias": False, "rngs": nnx.Rngs(0)}
    up = nnx.Linear(K, K, kernel_init=annotated(None, "model", role="up"), **options)
    down = nnx.Linear(K, N, kernel_init=annotated("model", None), **options)
    return nnx.Dict(up=up, down=down)


@in_both_modes
def test_a_sharded_model_stays_sharded(rng, mode):
    mesh, x = make_mesh(mode), normal(rng, (8, K))
    with jax.set_mesh(mesh):
        small = quantize_model(tensor_parallel(), "int8")
        assert (small.up.kernel.out_sharding, small.up.kernel.role) == ((None, "model"), "up")
        assert_sharded(small.up.kernel.matrix, mesh, None, "model")
        assert_sharded(small.down.kernel.matrix, mesh, "model", None)

        tuned = add_lora(small, 2, rngs=nnx.Rngs(0))
        hidden, y = nnx.jit(lambda m: (m.up(x), m.down(m.up(x), jax.P())))(tuned)
        if mode == EXPLICIT:
            merged = merge_lora(tuned.down).kernel
            assert_sharded(merged.matrix, mesh, "model", None)
            assert merged.out_sharding == ("model", None)

        abstract = nnx.eval_shape(lambda: quantize_model(tensor_parallel(), "int8"))
    assert_product(
        y, np.asarray(hidden), weights_of(jax.device_get(small.down.kernel.matrix)).dense
    )
    state = nnx.state(small)
    planned = jax.tree.map(lambda leaf: leaf.sharding, nnx.state(abstract))
    for shardings in (nnx.get_named_sharding(state, mesh), planned):
        same = jax.tree.map(lambda a, s: a.sharding.spec == s.spec, state, shardings)
        assert jax.tree.all(same)


@in_both_modes
def test_layers_take_flax_s_metadata(mode):
    mesh = make_mesh(mode)

    def options(*stack):
        return {
            "use_bias": True,
            "kernel_metadata": {"out_sharding": (*stack, None, "model"), "role": "up"},
            "bias_metadata": {"out_sharding": (*stack, "model")},
            "rngs": nnx.Rngs(0),
        }

    with jax.set_mesh(mesh):
        layers = {(): Linear(K, N, **options()), (None,): Experts(2, K, N, **options(None))}
    for stack, layer in layers.items():
        assert layer.kernel.role == "up"
        assert_sharded(layer.kernel.matrix, mesh, *stack, None, "model")
        assert_sharded(layer.bias[...], mesh, *stack, "model")


def test_host_weights_go_to_a_mesh_by_their_annotations(rng):
    mesh = make_mesh(AUTO)
    with jax.set_mesh(mesh):
        model = nnx.eval_shape(tensor_parallel)
    model = jax.tree.map(lambda leaf: np.sign(normal(rng, leaf.shape)), model)
    with pytest.warns(UserWarning, match="'down' is replicated, not sharded.*along K"):
        small = quantize_model(model, "int8", rules={"down": "ternary"}, device=mesh)
    assert_sharded(small.up.kernel.matrix, mesh, None, "model")
    assert_sharded(small.down.kernel.matrix, mesh)


def test_linen_keeps_its_annotations(rng):
    mesh, x = make_mesh(AUTO), normal(rng, (8, K))
    init = nn.with_logical_partitioning(nn.initializers.ones, ("embed", "heads", "width"))
    layer = nn.DenseGeneral((2, K // 2), kernel_init=init, use_bias=False)
    box = nn.LogicallyPartitioned(normal(rng, (K, 2, K // 2)), ("embed", "heads", "width"))
    rules = (("heads", "model"),)
    with nn.logical_axis_rules(rules):
        small, packed = jaxq.linen.quantize_model(
            layer, {"params": {"kernel": box}}, "int8", x, device=mesh
        )
    kernel = packed["params"]["kernel"]
    assert kernel.names == box.names
    assert_sharded(kernel.value.matrix, mesh, None, "model")
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(packed), mesh, rules)
    assert_sharded(
        nn.unbox(jax.device_put(packed, shardings))["params"]["kernel"].matrix, mesh, None, "model"
    )
    y = jax.jit(small.apply)(packed, x)
    assert_product(y.reshape(8, K), x, weights_of(jax.device_get(kernel.value.matrix)).dense)


def test_the_result_goes_to_the_device_or_stays_with_its_kernel(rng):
    host, target = jax.devices("cpu")[-1], jax.devices()[0]
    model = nnx.eval_shape(lambda: nnx.Linear(K, K, rngs=nnx.Rngs(0)))
    in_numpy = jax.tree.map(lambda leaf: normal(rng, leaf.shape), model)
    on_host = jax.device_put(in_numpy, host)

    def devices(tree):
        return set().union(*(leaf.devices() for leaf in jax.tree.leaves(tree)))

    assert devices(quantize_model(in_numpy, "int8").kernel) == {target}
    assert devices(quantize_model(on_host, "int8")) == {host}
    assert devices(quantize_model(on_host, "int8", device=target)) == {target}
    assert devices(on_host) == {host}
    with pytest.raises(TypeError, match="device must be"):
        quantize_model(on_host, "int8", device="gpu")


@pytest.mark.parametrize("format", ["int4", "sub1"])
def test_a_large_kernel_reaches_the_device_in_pieces(rng, monkeypatch, format):
    limit = 32 * 32
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", limit)
    sizes, check = [], packing.require
    monkeypatch.setattr(
        packing, "require", lambda a, *rest: (sizes.append(a.size), check(a, *rest))
    )
    # A stack of two kernels [N, experts, K], whose last run of channels is not a whole tile.
    matrices = np.float32(sparse_weights(rng, (2, 2, 32, 56), share_of_zeros=0.6).dense)
    if format == "int4":
        matrices = normal(rng, matrices.shape)
    kernel, folding = matrices.transpose(0, 3, 1, 2), Folding((56, 2, 32), (2,), (1,))
    packed = packing.pack_kernel_quietly(kernel, folding, Scheme.create(format), "w")
    assert max(sizes) <= (limit if format == "int4" else 32 * 56)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(packed))
    error = np.linalg.norm(weights_of(packed.matrix).dense - matrices) / np.linalg.norm(matrices)
    assert error <= (0.1 if format == "int4" else 0)
    assert packing.rounding_error(kernel, packed) == pytest.approx(error, rel=1e-4)


def test_trainable_layers_in_an_explicit_mesh():
    def gradients():
        model = tensor_parallel()
        model.embed = nnx.Embed(N, K, embedding_init=annotated("model", None), rngs=nnx.Rngs(0))
        model = quantize_model(model, "int8", trainable=True)
        ids, by_token = jnp.zeros(8, jnp.int32, out_sharding=jax.P("data")), jax.P("data")
        return nnx.grad(lambda m: m.down(m.up(m.embed(ids, by_token)), by_token).sum())(model)

    with jax.set_mesh(make_mesh(EXPLICIT)):
        specs = [leaf.sharding.spec for leaf in jax.tree.leaves(jax.eval_shape(gradients))]
    assert specs == [jax.P("model", None), jax.P("model", None), jax.P(None, "model")]


def test_an_adapted_embedding_in_an_explicit_mesh():
    def rows_and_gradients():
        table = nnx.Embed(N, K, embedding_init=annotated("model", None), rngs=nnx.Rngs(0))
        tuned = add_lora(quantize_model(table, "int8"), layers="*", rngs=nnx.Rngs(0))
        ids = jnp.zeros(8, jnp.int32, out_sharding=jax.P("data"))
        return tuned(ids), nnx.grad(lambda m: m(ids).sum())(tuned)

    with jax.set_mesh(make_mesh(EXPLICIT)):
        rows, gradients = jax.eval_shape(rows_and_gradients)
    assert (rows.sharding.spec, set(gradients)) == (jax.P("data", None), {"lora_a", "lora_b"})


@pytest.mark.parametrize("trainable", [False, True])
def test_annotated_experts_in_an_explicit_mesh(rng, trainable):
    mesh, x = make_mesh(EXPLICIT), normal(rng, (8, K))
    options = {"trainable": trainable, "use_bias": True, "bias_init": nnx.initializers.ones}
    init, spec = annotated("data", None, "model"), ("data", None, "model")
    with jax.set_mesh(mesh):
        layer = Experts(2, K, N, "int8", kernel_init=init, rngs=nnx.Rngs(0), **options)
        assert layer.kernel.out_sharding == spec
        assert_sharded(layer.kernel[...] if trainable else layer.kernel.matrix, mesh, *spec)
        if not trainable:
            layer = add_lora(layer, 2, rngs=nnx.Rngs(0))
        y = nnx.jit(lambda layer: layer(x, np.int32([4, 4])))(layer)
        gradients = nnx.eval_shape(nnx.grad(lambda m: m(x, np.int32([4, 4])).sum()), layer)
    assert set(gradients) == ({"bias", "kernel"} if trainable else {"bias", "lora_a", "lora_b"})
    exact = x.reshape(2, 4, K) @ np.random.default_rng(0).normal(size=(2, K, N)) + 1
    assert np.linalg.norm(np.asarray(y) - exact.reshape(8, N)) < 0.01 * np.linalg.norm(exact)
