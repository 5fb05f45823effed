"""`save` and `load` on trees, and the layout of the file."""

import collections
import dataclasses
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jaxq
import jaxq.io
import oracle
from jaxq._src.array.transform import InputTransform
from jaxq._src.io.safetensors_file import SafetensorsFile
from oracle import Scheme

DATA = Path(__file__).parent / "data"
# Between them: every format, group size and kind of stack, zeros, and partial tiles and bytes.
CASES = {
    "int8": (Scheme("int8", -1, False), (67, 5)),
    "fp8": (Scheme("fp8", 64), (67, 5)),
    "int4": (Scheme("int4", 32, False), (2, 67, 17)),
    "int2": (Scheme("int2", 128), (131, 5)),
    "ternary": (Scheme("ternary", 32), (131, 5)),
    "sub1": (oracle.SUB1, (2, 2, 67, 5)),
    "int3": (Scheme("int3", 16, False), (67, 5)),
    "int5": (Scheme("int5", -1), (67, 5)),
    "int6": (Scheme("int6", 64), (67, 5)),
    "nf4": (Scheme("nf4", 64), (67, 5)),
    "lut4": (Scheme("lut4", 32), (2, 67, 5)),
    "mxfp4": (Scheme("mxfp4", 32), (67, 5)),
    "nvfp4": (Scheme("nvfp4", 16), (67, 5)),
}
FIRST_FORMATS = "int8", "fp8", "int4", "int2", "ternary", "sub1"


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    return {name: oracle.random_weights(rng, shape, s) for name, (s, shape) in CASES.items()}


@pytest.fixture(scope="module")
def saved(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "weights.safetensors"
    jaxq.save(path, {name: w.qw for name, w in weights.items()})
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(oracle.assert_same_bits, actual, expected)


def decode_by_the_manual(tensors, name, record):
    """float64 weights of a tile format, following only docs/files.md."""
    *_, k, _ = record["shape"]
    format, data, inputs = record["format"], tensors[f"{name}:codes"], np.arange(k)
    if format == "ternary":
        codes = data[..., inputs // 5, :] // (3 ** (inputs % 5))[:, None] % 3 - 1.0
    else:
        width = int(format[-1])
        bits = np.unpackbits(data, axis=-2, bitorder="little").astype(np.int64)
        fields = sum(bits[..., width * inputs + bit, :] << bit for bit in range(width))
        codes = fields - 2.0**width * (fields >= 2 ** (width - 1))
    if format == "fp8":
        codes = fields.astype(np.uint8).view(oracle.E4M3).astype(np.float64)
    elif format == "lut4":
        codes = np.take_along_axis(tensors[f"{name}:levels"][..., None], fields, -2).astype(float)
    elif format in oracle.FIXED_LEVELS:
        codes = oracle.FIXED_LEVELS[format][fields].astype(np.float64)
    groups = inputs // record["group_size"] if record["group_size"] > 0 else 0 * inputs
    if record.get("zeros"):
        codes -= tensors[f"{name}:zeros"][..., groups, :]
    if record["group_size"] > 0:
        scales = tensors[f"{name}:group_scales"]
        if format in oracle.FP4_FORMATS:
            scales = 2.0 ** (scales - 127.0) if format == "mxfp4" else scales.view(oracle.E4M3)
        codes *= scales.astype(np.float64)[..., groups, :]
    return codes * tensors[f"{name}:channel_scales"][..., None, :]


def test_a_round_trip_keeps_every_bit_of_every_format(weights, saved):
    assert_same_tree(jaxq.load(saved), {name: w.qw for name, w in weights.items()})


@pytest.mark.parametrize("name", oracle.FORMATS)
def test_the_layout_is_the_documented_one(name, weights, saved):
    with safetensors.safe_open(saved, "numpy") as file:
        assert file.metadata()["jaxq.version"] == "2"
        record = json.loads(file.metadata()["jaxq.quantized"])[name]
    dense = decode_by_the_manual(safetensors.numpy.load_file(saved), name, record)
    np.testing.assert_array_equal(dense, weights[name].dense)


def test_a_file_gets_the_lowest_version_that_holds_it(weights, path, rng):
    small_groups = oracle.random_weights(rng, (67, 5), Scheme("fp8", 16)).qw
    first = {name: weights[name].qw for name in FIRST_FORMATS}
    for tree, version in [(first, "1"), (small_groups, "2"), (weights["nf4"].qw, "2")]:
        jaxq.save(path, tree)
        assert SafetensorsFile(path).metadata["jaxq.version"] == version
        assert_same_tree(jaxq.load(path), tree)


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("mxfp4", "group_scales", 255),
        ("nvfp4", "group_scales", 127),
        ("lut4", "levels", 1000),
        ("lut4", "levels", np.nan),
    ],
)
def test_scales_and_levels_that_kernels_cannot_take_are_refused(saved, path, name, part, value):
    tensors = safetensors.numpy.load_file(saved)
    tensors[f"{name}:{part}"].flat[0] = value
    safetensors.numpy.save_file(tensors, path, SafetensorsFile(saved).metadata)
    with pytest.raises(jaxq.io.BadFileError, match=f"'{name}' is corrupt: its {part}"):
        jaxq.load(path)


@pytest.mark.parametrize("name", oracle.FORMATS)
def test_a_large_matrix_is_read_in_runs_of_channels(name, path, rng, monkeypatch):
    monkeypatch.setattr("jaxq._src.io.tiles._LEAST_WEIGHTS", 1)
    monkeypatch.setattr("jaxq._src.io.tiles._LEAST_CHANNELS", 16)
    qw = oracle.random_weights(rng, (259, 37), CASES[name][0]).qw
    jaxq.save(path, qw)
    assert_same_tree(jaxq.load(path), qw)


def test_a_save_during_a_load_does_not_mix_two_files(weights, path, monkeypatch):
    old = {"a": np.ones(3, np.float32), "qw": weights["fp8"].qw}
    jaxq.save(path, old)
    real_open = os.open

    def open_and_be_replaced(name, *args, **kwargs):
        handle = real_open(name, *args, **kwargs)
        monkeypatch.undo()
        jaxq.save(path, {"b": np.zeros(999, np.float32)})
        return handle

    monkeypatch.setattr(os, "open", open_and_be_replaced)
    assert_same_tree(jaxq.load(path), old)
    assert list(jaxq.load(path)) == ["b"]


def test_sub1_holds_qmoes_streams_end_to_end(weights, saved):
    tensors = safetensors.numpy.load_file(saved)
    symbols = np.array([0, 2, 1], np.uint8)[weights["sub1"].codes].reshape(4, 67, 5)
    streams, offsets = zip(*map(oracle.encode_rows, symbols.mT), strict=True)
    np.testing.assert_array_equal(tensors["sub1:codes"], np.concatenate(streams))
    np.testing.assert_array_equal(tensors["sub1:offsets"].reshape(4, 6), offsets)


def test_every_tensor_is_aligned_and_no_larger_than_in_memory(weights, saved):
    assert all(t.offset % t.dtype.itemsize == 0 for t in SafetensorsFile(saved).tensors.values())
    for name, entry in jaxq.io.open_source(saved).entries.items():
        assert entry.nbytes <= weights[name].qw.nbytes + 16  # sub1's last offsets.


def test_the_file_of_version_1_opens():
    """Never write these two files again. The expected values are from oracle.py, in float64."""
    tree = jaxq.load(DATA / "version1.safetensors")
    expected = safetensors.numpy.load_file(DATA / "version1_expected.safetensors")
    assert list(tree) == ["weights", "layer", "extras"]
    assert {qw.format for qw in tree["weights"].values()} == set(FIRST_FORMATS)
    dense = jax.jit(lambda qws: {name: jaxq.dequantize(qw) for name, qw in qws.items()})
    actual = {**dense(tree["weights"]), "kernel": tree["layer"][0].dequantize()}
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        # Only the Hadamard rotation adds numbers, and so rounds more than once.
        slack = 2e-7 * np.abs(values).max() if name == "rotated" else 0
        np.testing.assert_allclose(actual[name], values, 2e-7, slack, err_msg=name)
    assert tree["layer"][0].activations == "int8"
    bias, (step, nothing), key = tree["extras"]
    oracle.assert_same_bits(bias, np.array([1, -2, 0.5], oracle.BF16))
    assert (step, nothing) == (7, None)
    np.testing.assert_array_equal(jax.random.key_data(key), [0, 5])


@pytest.mark.parametrize("fields", [(), ("permutation",), ("signs",), ("permutation", "signs")])
def test_an_input_transform_survives(fields, weights, rng, path):
    order = np.stack([rng.permutation(67) for _ in range(2)]).astype(np.int32)
    leaves = {"permutation": order, "signs": rng.choice(np.int8([-1, 1]), (2, 67))}
    transform = InputTransform(**{field: leaves[field] for field in fields})
    qw = dataclasses.replace(weights["int4"].qw, transform=transform)
    jaxq.save(path, qw)
    assert_same_tree(jaxq.load(path), qw)


def test_nests_keep_their_containers_keys_order_and_scalars(path):
    ones = np.ones(2, np.float32)
    tree = {"z": [1, 2.5, (True, "é\n", None)], 3: {}, "a": (), "__metadata__": ones, "": [[]]}
    jaxq.save(path, tree)
    loaded = jaxq.load(path)
    np.testing.assert_array_equal(loaded["__metadata__"], ones)
    assert repr(loaded | {"__metadata__": 0}) == repr(tree | {"__metadata__": 0})


def test_arrays_keep_their_dtypes_and_shapes(rng, path):
    dtypes = [bool, np.uint8, np.int16, np.complex64, oracle.E4M3, *oracle.DTYPES]
    arrays = [rng.uniform(0, 9, (3, 5)).astype(dtype).T for dtype in dtypes]
    arrays += [np.zeros((0, 3), np.int32), np.float32(3), jnp.arange(3)]
    wide = [np.array([2**40]), np.array(1 + 2.0**-40)]
    jaxq.save(path, [arrays, wide, np.arange(3, dtype=">i4")])
    loaded = jaxq.load(path)
    assert_same_tree(loaded, [arrays, wide, np.arange(3, dtype=np.int32)])
    assert all(isinstance(array, jax.Array) for array in loaded[0])


def test_paths_that_spell_the_same_name_stay_apart(weights, path):
    a, b, c = (np.full(2, value, np.float32) for value in range(3))
    tree = {"a/b": a, "a": {"b": b}, "w:codes": c, "w": weights["int8"].qw}
    jaxq.save(path, tree)
    assert_same_tree(jaxq.load(path), tree)


def test_a_shared_array_is_stored_and_loaded_once(weights, path):
    jaxq.save(path, {"a": weights["int8"].qw, "b": weights["int8"].qw})
    assert list(jaxq.io.open_source(path)) == ["a"]
    loaded = jaxq.load(path)
    assert loaded["a"] is loaded["b"]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys(impl, path):
    keys = jax.random.split(jax.random.key(1, impl=impl), 3)
    jaxq.save(path, keys)
    assert (jaxq.load(path, like=jax.eval_shape(lambda: keys)) == keys).all()


def test_like_gives_the_containers_and_the_code(weights, path):
    pair = collections.namedtuple("Pair", ["w", "rest"])
    tree = pair(weights["int8"].qw, collections.OrderedDict(b=np.ones(3, np.float32), f=abs))
    jaxq.save(path, tree)
    assert list(jaxq.load(path)) == ["w", "rest"]
    abstract = [jax.ShapeDtypeStruct(shape, np.float16) for shape in ((67, 5), (3,))]
    loaded = jaxq.load(path, pair(abstract[0], collections.OrderedDict(b=abstract[1], f=abs)))
    assert loaded.rest.pop("f") is tree.rest.pop("f")
    assert_same_tree(loaded, tree)


def test_a_like_that_does_not_fit_is_refused(weights, path):
    qw, b = weights["int8"].qw, np.ones((67, 5), np.float32)
    jaxq.save(path, {"w": qw, "b": b, "n": 1})
    for change, message in [
        ({"x": b}, "the file has no 'x'"),
        ({"b": None}, r"'b' has shape \(67, 5\) in the file, but \(\)"),
        ({"w": b.T}, r"'w' has shape \(67, 5\) in the file, but \(5, 67\)"),
        ({"b": qw}, "'b' is a float32 array in the file, but a QArray"),
        ({"n": b}, "'n' is a scalar"),
    ]:
        with pytest.raises(ValueError, match=f"tree.safetensors does not fit `like`: {message}"):
            jaxq.load(path, like={"w": qw, "b": b, "n": 0} | change)
    with pytest.raises(ValueError, match="`like` has no place for b"):
        jaxq.load(path, like={"w": qw})


def test_loaded_arrays_do_not_depend_on_the_file(weights, path):
    tree = [weights["int8"].qw, weights["sub1"].qw, np.ones(4096, np.float32)]
    jaxq.save(path, tree)
    loaded = jaxq.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_tree(loaded, tree)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(weights, path, monkeypatch):
    jaxq.save(path, {"step": 1})
    before, qw = path.read_bytes(), weights["int8"].qw
    spoiled = dataclasses.replace(qw, channel_scales=np.full(5, np.nan, np.float32))
    for leaf, error, message in [
        (object(), TypeError, "'b': it is a object"),
        ({1.5: 0}, TypeError, "key 1.5"),
        ({1: 0, "1": 0}, ValueError, "the same as text"),
        (jax.eval_shape(lambda: qw), TypeError, "'b': it is abstract"),
        (np.array(["text"]), TypeError, "safetensors cannot hold"),
        (spoiled, ValueError, "'b': its channel_scales hold NaN"),
    ]:
        with pytest.raises(error, match=message):
            jaxq.save(path, {"a": qw, "b": leaf})

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxq.save(path, qw)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_bad_destinations(tmp_path):
    with pytest.raises(FileNotFoundError, match="No such folder"):
        jaxq.save(tmp_path / "absent" / "a.safetensors", {})
    with pytest.raises(FileExistsError, match="not a regular file"):
        jaxq.save(tmp_path, {})


def test_replacing_a_file_keeps_its_permissions(path):
    jaxq.save(path, 1)
    path.chmod(0o600)
    jaxq.save(path, 2)
    assert (jaxq.load(path), path.stat().st_mode & 0o777) == (2, 0o600)


def test_read_gives_flat_names(weights, path):
    jaxq.save(path, {"layers": [{"w": weights["int8"].qw, "b": np.ones((2, 3), np.float32)}]})
    expected = {"layers/0/w": weights["int8"].qw, "layers/0/b": np.ones((2, 3), np.float32)}
    assert_same_tree(jaxq.io.read(path), expected)
