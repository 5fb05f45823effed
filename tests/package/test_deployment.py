"""Export, the persistent compilation cache, Orbax, pickle, and threads."""

import dataclasses
import functools
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P

import jaxq
import jaxq.nnx
from jaxq._src.array.transform import InputTransform
from jaxq._src.runtime import native
from meshes import AUTO, EXPLICIT, assert_sharded, make_mesh, place
from oracle import (
    BF16,
    F32,
    MANY_TOKENS,
    SUB1,
    Call,
    Scheme,
    abstract_qarray,
    assert_product,
    assert_same_bits,
    normal,
    random_weights,
)
from processes import run_processes

K, N = 256, 32
EVERY_FORMAT = [
    Scheme("int8", -1),
    Scheme("fp8", -1),
    Scheme("int4", 32, False),
    Scheme("int2", 64),
    Scheme("ternary", 128),
    SUB1,
]

export = functools.partial(jax.export.export, disabled_checks=jaxq.export.disabled_checks())


@pytest.fixture
def weights(rng):
    return [random_weights(rng, (K, N), scheme) for scheme in EVERY_FORMAT]


@jax.jit
def multiply_all(x, qws):
    return [x @ qw for qw in qws]


def any_batch(dtype, batch="batch", **sharding):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, {K}"), dtype, **sharding)


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(assert_same_bits, actual, expected)


RELOAD = """
import pathlib, pickle, sys
import jax
import jaxq

folder = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
batches, qws = pickle.loads((folder / "inputs").read_bytes())
results = [exported.call(x, qws) for x in batches]
(folder / "results").write_bytes(pickle.dumps(jax.device_get(results)))
"""


def test_an_export_serves_any_batch_in_a_new_process(rng, weights, tmp_path):
    pytest.importorskip("flatbuffers")
    signs = rng.choice(np.int8([-1, 1]), K)
    qws = [w.qw for w in weights]
    qws.append(dataclasses.replace(qws[0], transform=InputTransform(signs=signs)))
    matrices = [*(w.dense for w in weights), signs[:, None] * weights[0].dense]
    batches = [normal(rng, (m, K), BF16) for m in (1, MANY_TOKENS)]

    (tmp_path / "program").write_bytes(export(multiply_all)(any_batch(BF16), qws).serialize())
    (tmp_path / "inputs").write_bytes(pickle.dumps((batches, qws)))
    run_processes(RELOAD, [[tmp_path]])
    for x, results in zip(batches, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        for y, dense in zip(results, matrices, strict=True):
            assert_product(y, x, dense)


def test_a_tensor_parallel_export(rng):
    mesh, weights, x = make_mesh(EXPLICIT), random_weights(rng, (K, N)), normal(rng, (6, K))
    arguments = place(x, mesh, "data", "model"), place(weights.qw, mesh, "model")
    exported = export(jax.jit(jaxq.matmul))(*arguments)
    assert "all_reduce" in exported.mlir_module()
    assert_product(exported.call(*arguments), x, weights.dense)

    symbolic = any_batch(F32, "2 * b", sharding=arguments[0].sharding), arguments[1]
    with pytest.warns(RuntimeWarning, match="symbolic sizes.*Export each size"):
        exported = export(jax.jit(jaxq.matmul))(*symbolic)
    assert_product(exported.call(*arguments), x, weights.dense)
    mapped = jax.shard_map(jaxq.matmul, mesh=mesh, in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="symbolic size inside shard_map"):
        export(jax.jit(mapped))(any_batch(F32), place(weights.qw, mesh))


def test_an_export_warns_that_it_cannot_partition_auto_axes(rng):
    mesh, weights, x = make_mesh(AUTO), random_weights(rng, (K, N)), normal(rng, (6, K))
    arguments = place(x, mesh), place(weights.qw, mesh, "model")
    with pytest.warns(RuntimeWarning, match="Auto axes in an exported program"):
        exported = export(jax.jit(jaxq.matmul))(*arguments)
    assert_product(exported.call(*arguments), x, weights.dense)


def test_an_export_for_gpus_that_are_not_here(monkeypatch):
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "usable", lambda platform: True)
    mesh = jax.sharding.AbstractMesh((8,), ("model",), (EXPLICIT,))
    qw = place(abstract_qarray((1024, 64)), mesh, "model")
    x = jax.ShapeDtypeStruct((1, 1024), BF16, sharding=jax.NamedSharding(mesh, P(None, "model")))
    text = export(jax.jit(jaxq.matmul), platforms=["cuda"])(x, qw).mlir_module()
    assert len(re.findall(r"custom_call @jaxq_matmul.*tensor<1x128xbf16>.*<1x64xf32>", text)) == 1


CACHED = """
import pathlib, pickle, sys
import jax
import jaxq

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
folder = pathlib.Path(sys.argv[1])
x, qw = pickle.loads((folder / "inputs").read_bytes())
placements = [qw]
if jax.device_count() > 1:
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    placements.append(jaxq.shard(qw, jax.NamedSharding(mesh, jax.P("model"))))
results = []
for placed in placements:
    for activations in (None, "int8"):
        hits.clear()
        y = jax.jit(lambda x, qw: jaxq.matmul(x, qw, activations=activations))(x, placed)
        results.append((activations, jax.device_get(y), any(hits)))
(folder / "results").write_bytes(pickle.dumps(results))
"""


def test_the_persistent_cache_serves_a_new_process_and_tells_calls_apart(rng, tmp_path):
    call = Call(normal(rng, (4, K)), random_weights(rng, (K, N)))
    (tmp_path / "inputs").write_bytes(pickle.dumps((call.x, call.weights.qw)))
    for warm in (False, True):
        run_processes(
            CACHED,
            [[tmp_path]],
            JAX_NUM_CPU_DEVICES="2",
            JAX_ENABLE_COMPILATION_CACHE="true",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="true",
        )
        for activations, y, hit in pickle.loads((tmp_path / "results").read_bytes()):
            assert hit == warm
            assert call._replace(activations=activations).mismatch(y) is None


class Model(nnx.Module):
    """A layer in each format."""

    def __init__(self, weights):
        self.layers = nnx.List(nnx.Linear(K, N, rngs=nnx.Rngs(0)) for _ in weights)
        for layer, w in zip(self.layers, weights, strict=True):
            jaxq.nnx.set_weights(layer, w.qw)

    def __call__(self, x):
        return [layer(x) for layer in self.layers]


def assert_model_computes(model, weights, x):
    for y, w in zip(jax.jit(Model.__call__)(model, x), weights, strict=True):
        assert_product(y, x, w.dense)


def test_pickle(rng, weights):
    qws, model = pickle.loads(pickle.dumps(([w.qw for w in weights], Model(weights))))
    assert_same_tree(qws, [w.qw for w in weights])
    assert_model_computes(model, weights, normal(rng, (4, K)))


def through_orbax(folder, tree, like):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", like)


def abstract(tree):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), tree)


def test_orbax_restores_every_format(rng, weights, tmp_path):
    graph, state = nnx.split(Model(weights))
    tree = {"model": state, "matrices": [w.qw for w in weights]}
    restored = through_orbax(tmp_path, tree, abstract(tree))
    assert_same_tree(restored, tree)
    assert_model_computes(nnx.merge(graph, restored["model"]), weights, normal(rng, (4, K)))


def test_orbax_restores_into_a_model_that_never_had_float_weights(rng, tmp_path):
    def make():
        return jaxq.nnx.quantize_model(nnx.Linear(K, N, rngs=nnx.Rngs(0)), "int8")

    model, (graph, like) = make(), nnx.split(nnx.eval_shape(make))
    restored = nnx.merge(graph, through_orbax(tmp_path, nnx.state(model), like))
    x = normal(rng, (4, K))
    assert_same_bits(restored(x), model(x))


def test_orbax_restores_onto_a_mesh(rng, tmp_path):
    mesh, qw = make_mesh(AUTO), random_weights(rng, (K, N)).qw
    like = place(abstract(qw), mesh, "model", "data")
    restored = through_orbax(tmp_path, {"w": qw}, {"w": like})["w"]
    assert_sharded(restored, mesh, "model", "data")
    assert_same_tree(restored, qw)


def test_threads_that_call_at_once_get_the_same_bits(rng, weights):
    threads, qws = 6, [w.qw for w in weights]
    batches = [normal(rng, ((2, 40)[index % 2], K), BF16) for index in range(threads)]
    together = threading.Barrier(threads)

    def work(x):
        together.wait(timeout=60)  # So that they also trace and compile at once.
        return [jax.device_get(multiply_all(x, qws)) for _ in range(20)]

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(work, batches))
    for x, repeats in zip(batches, results, strict=True):
        alone = multiply_all(x, qws)
        for y, w in zip(alone, weights, strict=True):
            assert_product(y, x, w.dense)
        for repeat in repeats:
            assert_same_tree(repeat, alone)


def test_use_kernel_stays_in_its_thread(weights):
    x, qw = jax.ShapeDtypeStruct((1, K), BF16), weights[0].qw
    chosen = jaxq.explain(x, qw)
    with jaxq.use_kernel("dequantize"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(jaxq.explain, x, qw).result() == chosen
