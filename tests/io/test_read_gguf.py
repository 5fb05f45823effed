"""GGUF files, against llama.cpp's decoder, the gguf package's, and the formats' definitions."""

import struct
import sys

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
    **dict.fromkeys(("TQ2_0", "Q2_0", "PQ2_0"), "int2"),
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
    with pytest.warns(UserWarning, match=r"Q5_0 \(codes kept\).*Q6_K \(rounded\).*int8") as notices:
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


@pytest.mark.filterwarnings("ignore:.*grow to int8")
def test_every_type_that_the_gguf_package_decodes_opens(tmp_path, rng):
    gguf = pytest.importorskip("gguf")
    tensors, expected = {}, {}
    for kind, (size, nbytes) in gguf.GGML_QUANT_SIZES.items():
        if size == 1 or kind.name in ("Q8_1", "Q8_K", "Q1_0"):
            continue
        blocks = rng.integers(256, size=(4096, nbytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        data = blocks[(peaks > 1) & (peaks < 1000)][: N * K // size].reshape(N, -1)
        tensors[kind.name] = kind.value, (N, K), data.tobytes()
        expected[kind.name] = gguf.dequantize(data, kind).T
    for name, qw in read(write_gguf(tmp_path / "a.gguf", tensors)).items():
        assert_decodes_as(jaxq.dequantize(qw), expected[name], name)


def test_the_notice_names_a_type_once(tmp_path):
    pytest.importorskip("gguf")
    zeros = 14, (N, K), bytes(N * K // 256 * 210)
    with pytest.warns(UserWarning, match=r"for Q6_K \(rounded\), so"):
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
