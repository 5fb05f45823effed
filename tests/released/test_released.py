"""What earlier releases wrote still opens, and what they offered is still there."""

import functools
import importlib
import json
import pickle
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
import jaxq.linen
import jaxq.nnx
import make
from oracle import assert_same_bits

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
IDS = np.arange(4)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@functools.cache
def expected(release):
    with np.load(release / "expected.npz") as stored:
        return dict(stored)


def unpickle(path):
    return pickle.loads(path.read_bytes())


def restore(path, like):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, jax.tree.map(jnp.zeros_like, like))


def assert_near(actual, wanted, tolerance=1e-3):
    assert actual.shape == wanted.shape
    error = np.linalg.norm(np.asarray(actual, np.float64) - wanted)
    assert error <= tolerance * np.linalg.norm(wanted)


def open_arrays(release, kind):
    saved = jaxq.load(release / "arrays.safetensors")
    path = release / f"arrays.{kind}"
    if kind == "msgpack":
        return flax.serialization.from_bytes(jax.tree.map(jnp.zeros_like, saved), path.read_bytes())
    if kind == "orbax":
        return restore(path, saved)
    return unpickle(path) if kind == "pickle" else saved


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "orbax", "msgpack"])
def test_arrays_of_every_format(release, kind):
    arrays, saved = open_arrays(release, kind), open_arrays(release, "safetensors")
    assert len(arrays) >= 9
    assert jax.tree.structure(arrays) == jax.tree.structure(saved)
    x = expected(release)["x"]
    for name, qw in arrays.items():
        assert_near(jaxq.dequantize(qw), expected(release)[name], 1e-6)
        assert_near(x @ qw, x.astype(np.float64) @ expected(release)[name])


def test_an_exported_program(release):
    pytest.importorskip("flatbuffers")
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    program = jax.export.deserialize(bytearray((release / f"program.{platform}").read_bytes()))
    arrays, dense = open_arrays(release, "safetensors"), expected(release)
    results, x = program.call(dense["x"], arrays), dense["x"].astype(np.float64)
    for name in arrays:
        assert_near(results[name], x[:2] @ dense[name])
    assert_near(results["many"], x @ dense["int4"] + 1)
    assert_near(results["activations"], x @ dense["int8"], 0.02)
    first, second = dense["int4_stack"]
    assert_near(results["ragged"], np.concatenate([x[:2] @ first, x[2:6] @ second]))
    assert_near(results["gradient"], dense["int4"].sum(axis=1)[None])
    keys = np.tile(x.reshape(-1, 64), (2, 1))
    weights = np.exp(keys[:8] @ keys.T / 32)
    assert_near(results["attention"], weights @ keys / weights.sum(axis=1, keepdims=True), 0.05)


def quantized_nnx():
    return jaxq.nnx.quantize_model(make.make_nnx(), "int4", group_size=32)


@pytest.mark.parametrize("name", ["nnx", "trainable", "tuned"])
def test_a_pickled_nnx_model(release, name):
    assert_near(unpickle(release / f"{name}.pickle")(IDS), expected(release)[name])


def test_a_saved_nnx_model_and_its_adapters(release):
    model = jaxq.load(release / "nnx.safetensors", like=nnx.eval_shape(make.make_nnx))
    assert_near(model(IDS), expected(release)["nnx"])
    tuned = jaxq.nnx.add_lora(model, rank=2, alpha=6, rngs=nnx.Rngs(2))
    like = nnx.state(tuned, nnx.LoRAParam)
    nnx.update(tuned, jaxq.load(release / "adapters.safetensors", like=like))
    assert_near(tuned(IDS), expected(release)["tuned"])


def test_an_nnx_model_from_orbax(release):
    graph, like = nnx.split(quantized_nnx())
    assert_near(
        nnx.merge(graph, restore(release / "nnx.orbax", like))(IDS), expected(release)["nnx"]
    )


def test_linen_variables(release):
    model, packed = unpickle(release / "linen.pickle")
    y = model.apply(packed, expected(release)["x"])
    assert_near(y, expected(release)["linen"])
    blank = jax.tree.map(jnp.zeros_like, packed)
    for variables in (
        flax.serialization.from_bytes(blank, (release / "linen.msgpack").read_bytes()),
        jaxq.load(release / "linen.safetensors"),
    ):
        assert_same_bits(model.apply(variables, expected(release)["x"]), y)


def assert_still_callable(before, now, where):
    """Every call that `before` took means the same to `now`."""
    by_name = {parameter[0]: parameter for parameter in now}
    for position, (name, kind, *default) in enumerate(before):
        if kind.startswith("VAR_"):
            assert kind in [parameter[1] for parameter in now], (where, name)
            continue
        assert name in by_name, (where, name)
        assert not default or by_name[name][2:] == default, (where, name)
        assert by_name[name][1] in (kind, "POSITIONAL_OR_KEYWORD"), (where, name)
        assert kind == "KEYWORD_ONLY" or now[position][0] == name, (where, name)
    names = [parameter[0] for parameter in before]
    for name, kind, *default in now:
        assert name in names or default or kind.startswith("VAR_"), (where, name)


def interface(release):
    return json.loads((release / "interface.json").read_text(encoding="utf-8"))


def test_public_names_and_signatures(release):
    for module_name, names in interface(release)["modules"].items():
        module = importlib.import_module(module_name)
        assert set(names) <= set(module.__all__)
        for name, before in names.items():
            value, where = getattr(module, name), f"{module_name}.{name}"
            if "parameters" in before:
                assert_still_callable(before["parameters"], make.parameters(value), where)
            assert set(before.get("members", ())) <= set(make.describe(value).get("members", ()))
            for method, signature in before.get("methods", {}).items():
                assert_still_callable(signature, make.parameters(getattr(value, method)), where)


def test_pickled_functions_and_classes(release):
    now = make.public_values()
    for name, value in unpickle(release / "names.pickle").items():
        assert value is now[name], name


def test_commands_and_their_flags(release):
    now = make.command_line()
    for command, flags in interface(release)["commands"].items():
        assert set(flags) <= set(now[command]), command
