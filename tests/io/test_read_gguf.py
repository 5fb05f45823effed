"""GGUF files, against llama.cpp's decoder, the gguf package's, and the formats' definitions."""

import struct
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import jaxq
from foreign import BLOCKS, FIXTURES, assert_decodes_as, plain, random_blocks, write_gguf
from jaxq.io import BadFileError, open_source, read
from oracle import BF16, F16, F32, assert_product, assert_same_bits, normal

N, K = 3, 512  # The fixture's shape, so that tests share compiled programs.
FORMATS = {
    "Q8_0": "int8",
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K"), "int4"),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), "int5"),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "lut4"),
    "Q3_K": "int3",
    "Q6_K": "int6",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
    **dict.fromkeys(("Q2_K", "TQ2_0", "Q2_0", "PQ2_0"), "int2"),
    **dict.fromkeys(("TQ1_0", "PTQ1_0", "Q1_0"), "ternary"),
}
HADAMARD = {
    "version": 1,
    "block_size": 64,
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "sign_mode": "identity",
    "weight_names": ["w"],
}


def hadamard_keys(**changes):
    return {f"prism.hadamard.{key}": value for key, value in (HADAMARD | changes).items()}


def rotation(block):
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    return np.kron(np.eye(K // block), signs) / np.sqrt(block)


def test_matches_llama_cpp_on_its_own_file():
    pytest.importorskip("gguf")
    source, decoded = open_source(FIXTURES / "types.gguf"), dict(np.load(FIXTURES / "types.npz"))
    with pytest.warns(UserWarning, match="for IQ3_S, so those tensors are rounded") as notices:
        tensors = read(FIXTURES / "types.gguf")
    assert len(notices) == 1
    assert len({entry.stored for entry in source.entries.values()}) == len(decoded) == 17
    for name, entry in source.entries.items():
        assert tensors[name].shape == entry.shape == (K, N)
        assert tensors[name].format == entry.format == FORMATS.get(entry.stored, "int8")
        assert_decodes_as(jaxq.dequantize(tensors[name]), decoded[name].T, entry.stored)


@pytest.mark.parametrize("kind", BLOCKS)
def test_random_blocks_are_exact_and_need_no_other_package(tmp_path, rng, kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    tensor, w = random_blocks(rng, kind, (N, K))
    qw = read(write_gguf(tmp_path / "a.gguf", {"w": tensor}))["w"]
    assert qw.format == FORMATS[kind]
    assert qw.zeros is None
    np.testing.assert_array_equal(jaxq.dequantize(qw), w.T)


@pytest.mark.filterwarnings("ignore:.*rounded to int8")
def test_every_type_that_the_gguf_package_decodes_opens(tmp_path, rng):
    gguf = pytest.importorskip("gguf")
    tensors, expected = {}, {}
    for kind, (size, nbytes) in gguf.GGML_QUANT_SIZES.items():
        if size == 1 or kind.name in ("Q8_1", "Q8_K", "Q1_0"):
            continue
        blocks = rng.integers(256, size=(4096, nbytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        if kind.name == "NVFP4":  # The package reads a NaN scale as 0, and jaxq refuses it.
            peaks[(blocks[:, :4] & 127 == 127).any(axis=1)] = 0
        data = blocks[(peaks > 1) & (peaks < 1000)][: N * K // size].reshape(N, -1)
        tensors[kind.name] = kind.value, (N, K), data.tobytes()
        expected[kind.name] = gguf.dequantize(data, kind).T
    for name, qw in read(write_gguf(tmp_path / "a.gguf", tensors)).items():
        assert qw.format == FORMATS.get(name, "int8")
        assert_decodes_as(jaxq.dequantize(qw), expected[name], name)


def test_the_notice_names_a_type_once(tmp_path):
    pytest.importorskip("gguf")
    zeros = 21, (N, K), bytes(N * K // 256 * 110)
    with pytest.warns(UserWarning, match="for IQ3_S, so"):
        tensors = read(write_gguf(tmp_path / "a.gguf", {"a": zeros, "b": zeros}))
    assert not jaxq.dequantize(tensors["b"]).any()


def test_groups_with_a_tiny_or_no_scale_keep_their_offset(tmp_path, rng):
    pairs = np.array([(0, 0), (0, -1.5), (2**-24, 3), (2**-10, 7)] * 12, F16)
    codes = rng.integers(16, size=(len(pairs), 32), dtype=np.uint8)
    blocks = np.hstack([pairs.view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])
    qw = read(write_gguf(tmp_path / "a.gguf", {"w": (3, (N, K), blocks.tobytes())}))["w"]
    expected = codes * pairs[:, :1].astype(np.float64) + pairs[:, 1:]
    np.testing.assert_allclose(jaxq.dequantize(qw), expected.reshape(N, K).T, rtol=2**-11)


def test_plain_tensors_keep_their_type_and_outlive_the_file(tmp_path, rng):
    arrays = {
        "norm": normal(rng, (5,), F32),
        "half": normal(rng, (3, 7), F16),
        "stack": normal(rng, (2, 3, 4), BF16),
        "ids": np.arange(4, dtype=np.int32),
        "empty": np.zeros((0, 4), F32),
    }
    tensors = {name: plain(array) for name, array in arrays.items()}
    path = write_gguf(tmp_path / "no-suffix", tensors, {"general.alignment": 64})
    result = read(path)
    path.write_bytes(bytes(path.stat().st_size))
    for name, array in arrays.items():
        assert isinstance(result[name], jax.Array)
        assert_same_bits(result[name], array.mT if array.ndim > 1 else array)


def test_experts_become_a_stack_and_a_vector_becomes_floats(tmp_path, rng):
    experts, w = random_blocks(rng, "Q4_0", (2, N, K))
    vector, v = random_blocks(rng, "Q8_0", (64,))
    tensors = read(write_gguf(tmp_path / "a.gguf", {"experts": experts, "vector": vector}))
    np.testing.assert_array_equal(jaxq.dequantize(tensors["experts"]), w.mT)
    np.testing.assert_array_equal(tensors["vector"], v)


@pytest.mark.parametrize(
    ("type_id", "weights", "nbytes", "extra_bits"),
    [
        *((10, 256, 84, 1.5), (11, 256, 110, 0.6), (12, 256, 144, 0.6), (13, 256, 176, 0.6)),
        *((14, 256, 210, 0.6), (6, 32, 22, 0.6), (7, 32, 24, 0.6), (20, 32, 18, 0.6)),
        *((23, 256, 136, 0.6), (39, 32, 17, 0.6), (40, 64, 36, 0.6)),
    ],
)
def test_common_types_stay_small_and_need_no_other_package(
    tmp_path, monkeypatch, type_id, weights, nbytes, extra_bits
):
    monkeypatch.setitem(sys.modules, "gguf", None)
    n, k = 1024, 4096
    data = bytes([32]) * (n * k // weights * nbytes)
    source = open_source(write_gguf(tmp_path / "a.gguf", {"w": (type_id, (n, k), data)}))
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    tracemalloc.start()
    qw = source["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert qw.bits_per_weight <= 8 * nbytes / weights + extra_bits
    assert peak < qw.nbytes + 2**23  # Two runs' temporaries. The floats would take 2^24 bytes.


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX frees what it sent to a GPU later")
def test_a_tensor_that_was_dropped_is_freed_before_the_next_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    tensor = 8, (4096, 4096), bytes(2**24 // 32 * 34)
    source = open_source(write_gguf(tmp_path / "a.gguf", {"a": tensor, "b": tensor}))
    tracemalloc.start()
    largest = max(source[name].nbytes for name in source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * largest


def test_a_scale_tensor_multiplies_its_weights_of_any_type(tmp_path, rng):
    (experts, stack), (matrix, w) = (random_blocks(rng, "Q4_0", s) for s in ((2, N, K), (N, K)))
    floats, inputs = normal(rng, (N, K), F16), normal(rng, (K,), F32)
    weights = {"a": matrix, "experts": experts, "float": plain(floats), "router": plain(floats)}
    scales = {"a": [0.125], "experts": [2, 0.5], "float": [3], "router": inputs}
    tensors = {f"{name}.weight": tensor for name, tensor in weights.items()}
    tensors |= {f"{name}.scale": plain(np.float32(scale)) for name, scale in scales.items()}
    result = read(write_gguf(tmp_path / "a.gguf", tensors | {"a.input_scale": plain(inputs[:1])}))
    assert [name for name in result if "scale" in name] == ["router.scale", "a.input_scale"]
    np.testing.assert_array_equal(jaxq.dequantize(result["a.weight"]), w.T / 8)
    np.testing.assert_array_equal(
        jaxq.dequantize(result["experts.weight"]), [2 * stack[0].T, stack[1].T / 2]
    )
    np.testing.assert_array_equal(result["float.weight"], 3 * floats.T.astype(F32))
    assert_same_bits(result["router.weight"], floats.T)
    for scale, message in [([1, 2], r"has shape \[2\]"), ([np.nan], "holds NaN")]:
        with pytest.raises(BadFileError, match=rf"'a\.scale' {message}"):
            read(write_gguf(tmp_path / "a.gguf", tensors | {"a.scale": plain(np.float32(scale))}))


def test_convolutions_and_biases_keep_their_axes(tmp_path, rng):
    shapes = {"conv1.weight": (2, 3, 4), "patch.weight": (2, 3, 4, 5), "video": (2, 3, 2, 4, 5)}
    shapes["ffn_up_exps.bias"] = 2, 3
    arrays = {name: normal(rng, shape, F16) for name, shape in shapes.items()}
    tensors = {name: plain(array) for name, array in arrays.items()}
    tensors["cut"], rows = random_blocks(rng, "Q8_0", (3, 32))
    arrays["cut"] = rows.reshape(2, 4, 3, 4).astype(F32)
    keys = {"comfy.gguf.orig_shape.cut": np.int32([2, 4, 3, 4])}
    source = open_source(write_gguf(tmp_path / "a.gguf", tensors, keys))
    for name, array in arrays.items():
        assert source.entries[name].shape == array.shape
        assert_same_bits(source[name], array)


def write_split(folder, stem, count, suffix=".gguf"):
    for index in range(count):
        path = folder / f"{stem}-{index + 1:05}-of-{count:05}{suffix}"
        write_gguf(path, {f"w{index}": plain(np.float32([count]))}, {"split.count": count})
    return path


@pytest.mark.parametrize("is_split", [False, True])
def test_capital_suffixes_and_the_hidden_files_of_macos(tmp_path, is_split):
    if is_split:
        path = write_split(tmp_path, "M", 2, ".GGUF")
    else:
        path = write_gguf(tmp_path / "M.GGUF", {"w0": plain(np.float32([1]))})
    (tmp_path / "._m.gguf").write_bytes(b"\0\5\26\7")
    assert len(read(path)) == len(read(tmp_path)) == 1 + is_split


def test_two_split_files_of_one_stem_stay_apart(tmp_path):
    for count, path in {count: write_split(tmp_path, "m", count) for count in (2, 3)}.items():
        assert [float(w[0]) for w in read(path).values()] == [count] * count
    with pytest.raises(BadFileError, match="several GGUF files"):
        read(tmp_path)


def test_an_open_file_outlives_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "a.gguf", {"w": plain(np.float32([1, 2]))})
    source = open_source("a.gguf")
    write_gguf(tmp_path / "b.gguf", {"longer": plain(np.zeros(99, F32))}).replace("a.gguf")
    monkeypatch.chdir("/")
    assert source["w"].tolist() == [1, 2]


def test_progress_is_counted_in_bytes(tmp_path, capsys):
    tensors = {name: plain(np.zeros(250_000, F32)) for name in "ab"}
    path, calls = write_gguf(tmp_path / "a.gguf", tensors), []
    read(path, progress=lambda *counts: calls.append(counts))
    read(path)
    assert calls == [(10**6, 2 * 10**6), (2 * 10**6, 2 * 10**6)]
    assert capsys.readouterr() == ("", "")
    read(path, progress=True)
    assert capsys.readouterr() == ("", "\rReading: 1 of 2 MB\rReading: 2 of 2 MB\n")


def test_id_42_is_told_apart_by_its_size(tmp_path, rng):
    (_, shape, data), w = random_blocks(rng, "PQ2_0", (64, K))
    path = write_gguf(tmp_path / "a.gguf", {"a": (42, shape, data), "b": (42, shape, data)})
    assert open_source(path).entries["a"].stored == "PQ2_0"
    np.testing.assert_array_equal(jaxq.dequantize(read(path)["b"]), w.T)
    with pytest.raises(BadFileError, match="early 1-bit type"):
        read(write_gguf(path, {"a": (42, shape, bytes(64 * K // 32 * 6))}))


def test_split_file_opens_from_any_part_or_its_folder(tmp_path):
    parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, part in enumerate(parts):
        keys = {"split.count": 2} | ({} if index else {"general.name": "m"})
        write_gguf(part, {f"w{index}": plain(np.float32([index]))}, keys)
    for path in (*parts, tmp_path):
        source = open_source(path)
        assert {name: float(w[0]) for name, w in source.items()} == {"w0": 0, "w1": 1}
        assert source.metadata["general.name"] == "m"
    parts[1].unlink()
    with pytest.raises(BadFileError, match=r"00002-of-00002\.gguf: shard 2 of 2 is missing"):
        read(parts[0])


def test_only_the_tensor_asked_for_is_read(tmp_path, rng):
    good, w = random_blocks(rng, "Q4_0", (N, K))
    spoiled = (*good[:2], struct.pack("<e", np.nan) + good[2][2:])
    source = open_source(write_gguf(tmp_path / "a.gguf", {"spoiled": spoiled, "good": good}))
    assert "spoiled" in source
    assert source.entries["good"].nbytes == len(good[2])
    np.testing.assert_array_equal(jaxq.dequantize(source["good"]), w.T)
    with pytest.raises(BadFileError, match=r"a\.gguf: tensor 'spoiled': a scale is NaN"):
        source["spoiled"]


def test_hadamard_rotation_with_signs(tmp_path, rng):
    tensor, stored = random_blocks(rng, "PTQ1_0", (N, K))
    signs = rng.choice(np.int32([-1, 1]), 128 + K)
    keys = hadamard_keys(
        version=2,
        tied_output=True,
        sign_mode="explicit",
        sign_widths=np.int32([128, K]),
        sign_values=signs,
        weight_names=["w", "float", "blk.0.ssm_out.weight"],
        inverse_weight_names=["token_embd.weight"],
        gdn_v_grouped=True,
    )
    keys |= {"general.architecture": "q", "q.ssm.time_step_rank": 8, "q.ssm.group_count": 2}
    tensors = dict.fromkeys(("w", "other", "token_embd.weight", "blk.0.ssm_out.weight"), tensor)
    tensors["float"] = plain(stored.astype(F16))
    result = read(write_gguf(tmp_path / "a.gguf", tensors, keys))

    x, signs = normal(rng, (2, K)), signs[128:]
    assert_product(x @ result["w"], x, signs[:, None] * rotation(64) @ stored.T)
    assert result["other"].transform is None
    for table in (jaxq.dequantize(result["token_embd.weight"]), result["float"]):
        np.testing.assert_allclose(table.T, signs[None] * (stored @ rotation(64)), atol=1e-5)
    regrouped = np.eye(K).reshape(K, 4, 2, K // 8).swapaxes(1, 2).reshape(K, K)
    w = regrouped * signs[None] @ rotation(64) @ stored.T
    assert_product(x @ result["blk.0.ssm_out.weight"], x, w)


def test_hadamard_rotation_of_experts(tmp_path, rng):
    tensor, stored = random_blocks(rng, "PTQ1_0", (2, N, K))
    qw = read(write_gguf(tmp_path / "a.gguf", {"w": tensor}, hadamard_keys()))["w"]
    np.testing.assert_allclose(jaxq.dequantize(qw), (stored @ rotation(64)).mT, atol=1e-5)


EXPLICIT = {"sign_mode": "explicit", "sign_widths": np.int32([64])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version is 3"),
        ({"version": 2}, "tied_output is False"),
        ({"version": 2, "tied_output": True}, "the file has output.weight"),
        ({"transform": "dct"}, "transform is dct"),
        ({"axis": "output"}, "axis is output"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 1024}, "does not divide its 512 inputs"),
        ({"weight_names": ["w", "w"]}, "without repeats"),
        ({"weight_names": ["v"]}, "no such matrix"),
        ({"inverse_weight_names": ["w"]}, "may hold only token_embd"),
        ({"sign_mode": "explicit"}, "sign_widths must list"),
        (EXPLICIT | {"sign_values": np.zeros(64, np.int32)}, "each 1 or -1"),
        (EXPLICIT | {"sign_values": np.ones(64, np.int32)}, "lacks its width, 512"),
    ],
)
def test_bad_hadamard_metadata_is_refused(tmp_path, changes, message):
    tensors = dict.fromkeys(("w", "output.weight"), plain(np.zeros((1, K), F32)))
    with pytest.raises(BadFileError, match=rf"a\.gguf: .*{message}"):
        read(write_gguf(tmp_path / "a.gguf", tensors, hadamard_keys(**changes)))
